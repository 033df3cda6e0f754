"""Measures evseg's duration and peak memory on large generated inputs, with one process for each command."""

from __future__ import annotations

import argparse
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import cycle, product
from pathlib import Path
from typing import Any

import imagecodecs
import nibabel
import numpy as np
import tifffile
from PIL import Image

INFERENCE_CONFIG_PATH = Path(__file__).parents[1] / "bundles/glas_segmentation/configs/inference.json"
TILE_SIZE = 512
TEXTURE_GRID_SIZE = 4
BACKGROUND_INTENSITY = 242
DOWNSAMPLE_FACTORS = (1, 4, 16)
MOSAIC_GRID_SIZE = 10
CROP_COUNT = 1000
CROP_SIZE = 128
CLASS_IMAGE_COUNT = 12
MANY_CLASS_VOLUMES = {"abdomen": ((192, 192, 160), 60), "body": ((512, 512, 500), 100)}
JOB_NAMES = ("image", "slides", "cases", "volume", "objects", "classes", *MANY_CLASS_VOLUMES)


def write_slide(path: Path, image_paths: list[Path], size: int, tissue_fraction: float) -> Path:
    """Write an SVS-like pyramid. Its top ``tissue_fraction`` is tiled with the images, and the rest is background."""
    images = [
        np.array(Image.open(image_path).resize((TILE_SIZE, TILE_SIZE), box=(0, 0, TILE_SIZE, TILE_SIZE)))
        for image_path in image_paths[: TEXTURE_GRID_SIZE**2]
    ]
    texture = np.vstack([np.hstack(images[row::TEXTURE_GRID_SIZE]) for row in range(TEXTURE_GRID_SIZE)])
    background_tile = imagecodecs.jpeg_encode(np.full((TILE_SIZE, TILE_SIZE, 3), BACKGROUND_INTENSITY, np.uint8))

    def generate_tiles(factor: int) -> Iterator[bytes]:
        level_texture = np.tile(np.array(Image.fromarray(texture).reduce(factor)), (factor, factor, 1))
        tissue_tiles = {}
        for row, column in np.ndindex(TEXTURE_GRID_SIZE, TEXTURE_GRID_SIZE):
            tile = level_texture[row * TILE_SIZE :, column * TILE_SIZE :][:TILE_SIZE, :TILE_SIZE]
            tissue_tiles[row, column] = imagecodecs.jpeg_encode(tile)
        for row, column in product(range(math.ceil(size / factor / TILE_SIZE)), repeat=2):
            is_tissue = row * TILE_SIZE * factor < tissue_fraction * size
            tissue_tile = tissue_tiles[row % TEXTURE_GRID_SIZE, column % TEXTURE_GRID_SIZE]
            yield bytes(tissue_tile if is_tissue else background_tile)

    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for factor in DOWNSAMPLE_FACTORS:
            writer.write(
                generate_tiles(factor),
                shape=(size // factor, size // factor, 3),
                dtype="uint8",
                tile=(TILE_SIZE, TILE_SIZE),
                compression="jpeg",
                description="Aperio Image Library\n|MPP = 0.62",
                metadata=None,
            )
    return path


def write_mosaic(directory: Path, image_paths: list[Path]) -> Path:
    """Write one labelled case that is a grid of the images, with a unique instance id for each gland."""
    grid_shape = (MOSAIC_GRID_SIZE, TILE_SIZE, MOSAIC_GRID_SIZE, TILE_SIZE)
    images = np.zeros((*grid_shape, 3), np.uint8)
    masks = np.zeros(grid_shape, np.uint16)
    for (row, column), path in zip(np.ndindex(MOSAIC_GRID_SIZE, MOSAIC_GRID_SIZE), cycle(image_paths)):
        images[row, :, column] = np.array(Image.open(path))[:TILE_SIZE, :TILE_SIZE]
        instances = np.array(Image.open(path.with_stem(f"{path.stem}_anno")), np.uint16)[:TILE_SIZE, :TILE_SIZE]
        masks[row, :, column] = np.where(instances, instances + masks.max(), 0)
    size = MOSAIC_GRID_SIZE * TILE_SIZE
    for subdirectory, array in (("images", images), ("labels", masks)):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        Image.fromarray(array.reshape(size, size, *array.shape[4:])).save(directory / subdirectory / "mosaic.png")
    return directory


def write_crops(directory: Path, image_paths: list[Path]) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    for index, path in zip(range(CROP_COUNT), cycle(image_paths)):
        left = index % 300
        Image.open(path).crop((left, 0, left + CROP_SIZE, CROP_SIZE)).save(directory / f"{index}.bmp")
    return directory


def write_volume(path: Path) -> Path:
    noise = np.random.default_rng(0).integers(0, 200, (64, 64, 30), np.int16)
    volume = np.kron(noise, np.ones((8, 8, 10), np.int16))
    nibabel.save(nibabel.Nifti1Image(volume, np.diag([0.35, 0.35, 0.5, 1])), path)
    return path


def write_multiclass_dataset(directory: Path, class_count: int) -> Path:
    """Write grayscale images of squares whose intensity determines their class."""
    rng = np.random.default_rng(0)
    for index in range(CLASS_IMAGE_COUNT):
        square_classes = np.random.default_rng(index).integers(class_count, size=(16, 16))
        label = np.kron(square_classes, np.ones((32, 32), int))
        image = label * (200 // class_count) + rng.integers(20, size=label.shape)
        for subdirectory, array in (("images", image), ("labels", label)):
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
            Image.fromarray(array.astype(np.uint8)).save(directory / subdirectory / f"{index}.png")
    return directory


def create_tiny_network(class_count: int) -> Any:
    """Return two pointwise convolutions that predict the class index which is nearest to a voxel's value."""
    import torch

    first: Any = torch.nn.Conv3d(1, 4, 1)
    second: Any = torch.nn.Conv3d(4, class_count, 1)
    indices = torch.arange(class_count)
    with torch.no_grad():
        first.weight.fill_(1)
        first.bias.zero_()
        second.weight.copy_(indices.view(-1, 1, 1, 1, 1).expand_as(second.weight))
        second.bias.copy_(-2 * indices.square())
    return torch.nn.Sequential(first, second)


def write_organ_dataset(directory: Path, shapes: Sequence[Sequence[int]], class_count: int) -> Path:
    """Write volumes of one box for each class, whose value is its index. Each mask is displaced by a voxel."""
    grid = np.arange(class_count, dtype=np.int16).reshape(5, 4, -1)
    for index, shape in enumerate(shapes):
        image = grid[np.ix_(*(np.arange(size) * count // size for size, count in zip(shape, grid.shape, strict=True)))]
        for subdirectory, array in (("images", image), ("labels", np.roll(image, 1, 0).astype(np.uint8))):
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), directory / subdirectory / f"{index}.nii.gz")
    return directory


def profile_many_classes(directory: Path, shape: Sequence[int], class_count: int) -> None:
    """Evaluate and export one volume, with windows of the planner's largest size."""
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    small_directory = write_organ_dataset(directory / "small", [(20, 20, 20 + size) for size in range(6)], class_count)
    large_directory = write_organ_dataset(directory / "large", [shape], class_count)
    bundle_root = directory / "model"
    options = {
        "network_def": json.dumps({"_target_": "large_inputs.create_tiny_network", "class_count": class_count}),
        "network::frozen_layers": [],
        "masks": "classes",
        "epochs": 1,
        "steps_per_epoch": 1,
        "learning_rate": 1e-12,
        "plan::intensity": "fixed",
        "plan::mean": [0],
        "plan::std": [1],
        "plan::mirror": False,
    }
    arguments = [word for name, value in options.items() for word in (f"--{name}", value)]
    profile_evseg("tiny network", "train", small_directory, "-o", bundle_root, "--overwrite", *arguments)
    title = f"{' x '.join(map(str, shape))} with {class_count} classes"
    model_arguments = ("-m", bundle_root, "--inferer::roi_size", "[96,96,96]")
    profile_evseg(f"{title}, evaluation", "evaluate", large_directory, "-o", directory / "scores", *model_arguments)
    profile_evseg(f"{title}, export", "predict", large_directory / "images", "-o", directory / "maps", *model_arguments)


def profile_python(title: str, *arguments: object) -> None:
    """Run Python with ``arguments``, and print its wall time, CPU time, peak memory and exit status."""
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    durations = f"{time.perf_counter() - start_time:.2f} s, {usage.ru_utime + usage.ru_stime:.2f} s of CPU"
    print(f"{title}: {durations}, {usage.ru_maxrss / 2**20:.2f} GB, exit status {status}", flush=True)


def profile_evseg(title: str, *arguments: object) -> None:
    profile_python(title, "-m", "evseg", *arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("glas", type=Path, help="the GlaS directory, whose test images provide the tissue")
    parser.add_argument("scratch_dir", type=Path, help="receives the generated inputs and the outputs")
    parser.add_argument("jobs", nargs="+", choices=JOB_NAMES)
    parser.add_argument("--volume_model", type=Path, help="a bundle trained on volumes with 1 mm spacing")
    arguments = parser.parse_args()
    scratch_directory = arguments.scratch_dir
    scratch_directory.mkdir(parents=True, exist_ok=True)
    maps_directory = scratch_directory / "maps"
    scores_directory = scratch_directory / "scores"
    test_paths = sorted(arguments.glas.glob("test*[0-9].bmp"))
    image_paths = [path for path in test_paths if min(Image.open(path).size) >= TILE_SIZE]

    def profile_prediction(title: str, source: Path, *options: object) -> None:
        profile_evseg(title, "predict", source, "-o", maps_directory / source.stem, *options)

    if "image" in arguments.jobs:
        profile_evseg("evseg --help", "--help")
        profile_python("import monai", "-c", "import monai")
        profile_prediction("one image, evseg", image_paths[0])
        command = ("-W", "ignore", "-m", "monai.bundle", "run", "--config_file", INFERENCE_CONFIG_PATH)
        path_options = ("--dataset_dir", image_paths[0], "--output_dir", maps_directory / "bundle")
        profile_python("one image, monai.bundle", *command, *path_options)
        profile_python("one image, Python", "-c", "import evseg, sys; evseg.load()(sys.argv[1])", image_paths[0])
    if "slides" in arguments.jobs:
        for size, tissue_fraction in ((10_000, 1.0), (40_000, 0.25)):
            slide_path = write_slide(scratch_directory / f"slide{size}.svs", image_paths, size, tissue_fraction)
            title = f"slide of {size} x {size}, {tissue_fraction:.0%} tissue"
            profile_prediction(title, slide_path, "--flips", "false")
    if "cases" in arguments.jobs:
        crop_directory = write_crops(scratch_directory / "cases", image_paths)
        profile_prediction(f"{CROP_COUNT:,} images of {CROP_SIZE} x {CROP_SIZE}", crop_directory, "--flips", "false")
    if "volume" in arguments.jobs:
        volume_path = write_volume(scratch_directory / "volume.nii")
        profile_prediction("volume of 512 x 512 x 300", volume_path, "-m", arguments.volume_model)
    for name, (shape, class_count) in MANY_CLASS_VOLUMES.items():
        if name in arguments.jobs:
            profile_many_classes(scratch_directory / name, shape, class_count)
    if "objects" in arguments.jobs:
        mosaic_directory = write_mosaic(scratch_directory / "objects", image_paths)
        title = f"evaluation of a mosaic of {MOSAIC_GRID_SIZE**2} images"
        profile_evseg(title, "evaluate", mosaic_directory, "-o", scores_directory)
    if "classes" in arguments.jobs:
        options = ("--masks", "classes", "--epochs", 1, "--steps_per_epoch", 20, "--controller::decisions", 1)
        for class_count in (2, 100):
            dataset_directory = write_multiclass_dataset(scratch_directory / f"classes{class_count}", class_count)
            bundle_root = scratch_directory / f"model{class_count}"
            title = f"{class_count} classes"
            profile_evseg(f"{title}, 20 steps", "train", dataset_directory, "-o", bundle_root, "--overwrite", *options)
            profile_evseg(
                f"{title}, evaluation", "evaluate", dataset_directory, "-m", bundle_root, "-o", scores_directory
            )
            profile_prediction(f"{title}, {CLASS_IMAGE_COUNT} images", dataset_directory / "images", "-m", bundle_root)


if __name__ == "__main__":
    main()
