"""Write the format-1 fixtures. Requires evseg at commit e256dfe on PYTHONPATH; see README.md."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import nibabel
import numpy as np
import torch
from PIL import Image

import evseg
from evseg.cli import main
from evseg.data.synthetic import gland_image
from evseg.handlers import LinearSchedule

FIXTURE_DIRECTORY = Path(__file__).resolve().parent
RELEASE_DIRECTORY = Path(evseg.__file__).resolve().parents[1]
GENERATED_DIRECTORIES = ("data", "bundles", "interrupted", "expected")
EXCLUDED_FILES = ("history.png", "reliability.png", "risk_coverage.png", "report.html", "*_overlay*", "layers")
SITE_CASE_COUNT = 8

COMMON_OPTIONS = {"device": "cpu", "precision": "float32", "epochs": 4}
SEGMENTATION_OPTIONS = COMMON_OPTIONS | {"steps_per_epoch": 12, "pretrained": "", "learning_rate": 0.02}
SEGMENTATION_OPTIONS |= {"split::review": 0.3, "plan::batch_size": 4}
DYNUNET_OPTIONS = {"network_def::filters": [4, 4, 4, 4, 4, 4], "controller::decisions": 8}
FIXTURES = {
    "grayscale": {
        "dataset": "grayscale",
        "input": "images/case_0.png",
        "interrupted_epoch": 4,
        "options": SEGMENTATION_OPTIONS | DYNUNET_OPTIONS | {"split::validation": 0.22},
    },
    "glands": {
        "dataset": "glands",
        "input": "testB_1.bmp",
        "options": SEGMENTATION_OPTIONS
        | {
            "bundle": "glas_segmentation",
            "flips": "true",
            "steps_per_epoch": 100,
            "network_def::widths": [4, 4, 4, 4],
            "network_def::decoder_widths": [4, 4, 4, 4],
            "plan::patch": [32, 32],
            "plan::scale": 0.75,
            "controller::decisions": 4,
        },
    },
    "volumes": {
        "dataset": "volumes",
        "input": "imagesTr/case_0.nii.gz",
        "options": SEGMENTATION_OPTIONS | DYNUNET_OPTIONS | {"steps_per_epoch": 40},
    },
    "overlay": {
        "dataset": "glands",
        "input": "testB_1.bmp",
        "overlays": ["segresnet.yaml", "strong_glas"],
        "options": SEGMENTATION_OPTIONS
        | {"method": "red", "split::validation": 0.25, "masks": "instances", "split::by_patient": "false"},
    },
    "classification": {
        "dataset": "classification",
        "input": "horizontal",
        "interrupted_epoch": 14,
        "options": COMMON_OPTIONS
        | {
            "bundle": "classification",
            "epochs": 16,
            "image_size": 12,
            "kl_weight": 0.02,
            "batch_size": 16,
            "learning_rate": 0.03,
            "network_def::widths": [8, 8],
            "controller::decisions": 16,
        },
    },
}


def save_image(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path)


def generate_blobs(rng, shape):
    """Return a noisy image with a bright and a dark sphere, and its label with the classes 1 and 2."""
    coordinates = np.moveaxis(np.indices(shape), 0, -1)
    label = np.zeros(shape, np.uint8)
    for class_index in (1, 2):
        center = rng.uniform(0.25, 0.75, len(shape)) * shape
        label[np.linalg.norm(coordinates - center, axis=-1) < 0.27 * min(shape)] = class_index
    image = np.array([100, 160, 50])[label] + rng.normal(0, 16, shape)
    return image.clip(0, 255).astype(np.uint8), label


def write_grayscale(directory, rng, names):
    for name in names:
        image, label = generate_blobs(rng, (24, 32))
        save_image(directory / "images" / f"{name}.png", image)
        save_image(directory / "labels" / f"{name}.png", label)


def write_volumes(directory, rng, names):
    affine = np.diag([-0.8, 0.8, 1.5, 1])
    for name in names:
        image, label = generate_blobs(rng, (12, 14, 10))
        for subdirectory, array in (("imagesTr", image), ("labelsTr", np.array([0, 3, 7], np.uint8)[label])):
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
            volume = nibabel.Nifti1Image(array, affine)
            volume.header.set_xyzt_units("mm")
            nibabel.save(volume, directory / subdirectory / f"{name}.nii.gz")
    (directory / "dataset.json").write_text('{"labels": {"0": "background", "3": "bright", "7": "dark"}}\n')


def write_glands(directory, rng, names):
    for name in names:
        image, instances = gland_image(rng, (160, 160))
        crop = (slice(60, 100), slice(56, 104))
        save_image(directory / f"{name}.bmp", image[crop])
        save_image(directory / f"{name}_anno.bmp", instances[crop])


def write_classification(directory, rng, names):
    for index, name in enumerate(names):
        class_name = ("horizontal", "vertical", "square")[index % 3]
        image = rng.integers(0, 80, (12, 12), np.uint8)
        start = rng.integers(1, 4)
        height, width = {"horizontal": (2, 9), "vertical": (9, 2), "square": (5, 5)}[class_name]
        image[start : start + height, start : start + width] += 175
        save_image(directory / class_name / f"{name}.png", image)


def make_names(prefix, count):
    return [f"{prefix}_{index}" for index in range(count)]


def write_datasets():
    """Write each training dataset, and a second one with the suffix ``_site`` for recalibration."""
    rng = np.random.default_rng(0)
    site_names = make_names("site", SITE_CASE_COUNT)
    for name, write_dataset, training_names, calibration_names in (
        ("grayscale", write_grayscale, make_names("case", 14), site_names),
        ("volumes", write_volumes, make_names("case", 14), site_names),
        ("glands", write_glands, [*make_names("train", 12), "testA_1", "testB_1"], site_names),
        ("classification", write_classification, make_names("case", 72), make_names("site", 18)),
    ):
        write_dataset(Path("data", name), rng, training_names)
        write_dataset(Path("data", f"{name}_site"), rng, calibration_names)


def format_training_arguments(fixture):
    arguments = []
    for option, value in fixture["options"].items():
        arguments += [f"--{option}", str(value)]
    for overlay in fixture.get("overlays", ()):
        arguments += ["--overlay", overlay]
    return arguments


def run_cli(*arguments, expected_status=0):
    status = main([str(argument) for argument in arguments])
    assert status == expected_status, arguments


def interrupt_training(epoch, *arguments):
    """Train, and raise ``KeyboardInterrupt`` at the first iteration of ``epoch``."""
    update_learning_rate = LinearSchedule.__call__

    def update_or_interrupt(schedule, engine):
        if engine.state.epoch == epoch:
            raise KeyboardInterrupt
        update_learning_rate(schedule, engine)

    with mock.patch.object(LinearSchedule, "__call__", update_or_interrupt):
        run_cli(*arguments, expected_status=1)


def write_fixture(name, fixture):
    dataset = Path("data", fixture["dataset"])
    bundle = Path("bundles", name)
    expected = Path("expected", name)
    training = ["train", dataset, *format_training_arguments(fixture)]
    run_cli(*training, "-o", bundle)

    model = ["-m", bundle, "--device", "cpu"]
    run_cli("evaluate", dataset, *model, "-o", expected / "evaluate")
    run_cli("predict", dataset / fixture["input"], *model, "-o", expected / "predict")
    recalibrated = Path("recalibrated", name)
    run_cli("calibrate", f"{dataset}_site", *model, "-o", recalibrated)
    (expected / "calibrate").mkdir()
    for path in ("models/calibration.json", "split.json"):
        shutil.copy(recalibrated / path, expected / "calibrate")

    if "interrupted_epoch" in fixture:
        interrupt_training(fixture["interrupted_epoch"], *training, "-o", Path("interrupted", name))
        resumed = shutil.copytree(Path("interrupted", name), Path("resumed", name))
        run_cli(*training, "-o", resumed)
        # The uninterrupted bundle is therefore also the expected result of resuming.
        resumed_weights = torch.load(resumed / "models/model.pt", weights_only=True)
        expected_weights = torch.load(bundle / "models/model.pt", weights_only=True)
        torch.testing.assert_close(resumed_weights, expected_weights, rtol=0, atol=0)


def write_all_fixtures():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)  # relative paths keep this machine's directories out of the files
        shutil.copy(FIXTURE_DIRECTORY / "segresnet.yaml", ".")
        write_datasets()
        for name, fixture in FIXTURES.items():
            write_fixture(name, fixture)
        for name in GENERATED_DIRECTORIES:
            shutil.rmtree(FIXTURE_DIRECTORY / name, ignore_errors=True)
            shutil.copytree(name, FIXTURE_DIRECTORY / name, ignore=shutil.ignore_patterns(*EXCLUDED_FILES))
        os.chdir(FIXTURE_DIRECTORY)

    manifest = {
        name: {
            "dataset": fixture["dataset"],
            "input": fixture["input"],
            "arguments": format_training_arguments(fixture),
        }
        for name, fixture in FIXTURES.items()
    }
    Path("manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
    components_page = (RELEASE_DIRECTORY / "docs/components.md").read_text()
    Path("components.yaml").write_text(re.findall(r"```yaml\n(.*?)```", components_page, re.DOTALL)[0])


if __name__ == "__main__":
    write_all_fixtures()
