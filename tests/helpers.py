"""Data generators, bundle runners and assertions that the tests share."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai.bundle import run
from PIL import Image

from evseg.utils.errors import format_user_error
from evseg.utils.resources import BUNDLES_DIRECTORY, OVERLAYS

TESTS_DIRECTORY = Path(__file__).resolve().parent
FORMAT1_DIRECTORY = TESTS_DIRECTORY / "data/format1"
COMMAND_TIMEOUT_SECONDS = 300
TORCHRUN = ("-m", "torch.distributed.run", "--nproc_per_node", "2", "--standalone", "--local_addr", "127.0.0.1")

SHORT_RUN_OPTIONS = {"epochs": 2, "steps_per_epoch": 4, "pretrained": "", "precision": "float32"}
TINY_GENERIC_OPTIONS = SHORT_RUN_OPTIONS | {"network_def::filters": [4, 8, 8, 8, 8, 8]}
TINY_GLAS_OPTIONS = SHORT_RUN_OPTIONS | {
    "network_def::widths": [8, 8, 16, 16],
    "network_def::decoder_widths": [16, 8, 8, 8],
    "plan::patch": [64, 64],
    "plan::scale": 0.5,
    "plan::batch_size": 4,
    "split::min_review_cases": 4,
}
TINY_CLASSIFICATION_OPTIONS = {"epochs": 2, "batch_size": 16, "network_def::widths": [8, 8], "precision": "float32"}
GRAYSCALE_BUNDLE_OPTIONS = TINY_GENERIC_OPTIONS | {"epochs": 4, "controller::decisions": 4}


def get_config_path(bundle, step):
    """``bundle`` is the name of a built-in bundle or the absolute path of a trained one."""
    return str(BUNDLES_DIRECTORY / bundle / "configs" / f"{step}.json")


def run_step(bundle, step, dataset_dir, output_dir, overlays=(), **options):
    """Run a bundle's step in this process and return ``output_dir``. Overlays are absolute or relative to configs/."""
    config_files = [get_config_path(bundle, step), *(str(OVERLAYS / overlay) for overlay in overlays)]
    output_dir = Path(output_dir)
    run(config_file=config_files, logging_file=False, dataset_dir=Path(dataset_dir), output_dir=output_dir, **options)
    return output_dir


def capture_error_message(function, *arguments, **options):
    """Call ``function`` and return the error message that a user would see, or None if the call succeeds."""
    try:
        function(*arguments, **options)
    except Exception as error:
        message = format_user_error(error)
        if message is None:
            raise
        return message
    return None


def get_error_message(function, *arguments, **options):
    """As :func:`capture_error_message`, for a call that must fail."""
    message = capture_error_message(function, *arguments, **options)
    assert message is not None, "Expected a user error, but the call succeeded."
    return message


def build_bundle_command(bundle, step, launcher=(), overlays=(), **options):
    """Return the arguments of ``python -m monai.bundle run``."""
    config_file = get_config_path(bundle, step)
    if overlays:
        config_file = str([config_file, *map(str, overlays)])
    command = [sys.executable, *launcher, "-m", "monai.bundle", "run", "--config_file", config_file]
    for option, value in options.items():
        command += [f"--{option}", str(value)]
    return command


def run_command(command, cwd=None):
    """Run a subprocess whose configs can use the handlers of this module."""
    python_path = os.pathsep.join(filter(None, [str(TESTS_DIRECTORY), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": python_path}
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=COMMAND_TIMEOUT_SECONDS
    )


class RankStateRecorder:
    """Trainer handler that saves what each rank holds at the end of training to ``rank_<rank>.pt``."""

    def __init__(self, directory, controller):
        self.directory = Path(directory)
        self.controller = controller
        self.batch_sums = []

    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.record_batch)
        engine.add_event_handler(Events.COMPLETED, self.save_state)

    def record_batch(self, engine):
        self.batch_sums.append(float(engine.state.batch["image"].sum()))

    def save_state(self, engine):
        state = {
            "parameters": [parameter.detach().cpu() for parameter in engine.network.parameters()],
            "kl_weight": float(self.controller.kl_weight),
            "prior": self.controller.prior.tolist(),
            "batch_sums": self.batch_sums,
        }
        torch.save(state, self.directory / f"rank_{torch.distributed.get_rank()}.pt")


class CaseRecorder:
    """Inference handler that creates the file ``<case>.<rank>`` in ``directory`` for each case that a rank infers."""

    def __init__(self, directory):
        self.directory = Path(directory)

    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.record_cases)

    def record_cases(self, engine):
        for item in engine.state.batch:
            (self.directory / f"{item['case'].name}.{torch.distributed.get_rank()}").touch()


class MarkerFileHandler:
    """Handler that creates the file ``marker`` in ``output_dir`` when its engine completes."""

    def __init__(self, output_dir):
        self.path = Path(output_dir) / "marker"

    def attach(self, engine):
        engine.add_event_handler(Events.COMPLETED, lambda: self.path.touch())


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_csv_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_metrics(directory):
    return read_json(directory / "metrics.json")


def read_weights(bundle):
    return torch.load(bundle / "models/model.pt", weights_only=True)


def read_image(path):
    with Image.open(path) as image:
        return np.array(image)


def read_volume(path):
    return np.asanyarray(nibabel.load(path).dataobj)


def read_map(output_dir, case_name, kind="seg"):
    """Read an exported 2D or 3D map, such as ``seg`` or ``uncertainty``."""
    stem = output_dir / case_name / f"{case_name}_{kind}"
    if Path(f"{stem}.nii.gz").exists():
        return read_volume(f"{stem}.nii.gz")
    return read_image(f"{stem}.tif" if kind in ("confidence", "uncertainty", "novelty") else f"{stem}.png")


def write_image(path, image, **options):
    """Write an array or a PIL image, and return ``path``."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(image, Image.Image):
        image = Image.fromarray(image)
    image.save(path, **options)
    return path


def write_volume(path, array, affine):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nibabel.Nifti1Image(array, affine)
    image.header.set_xyzt_units("mm")
    nibabel.save(image, path)
    return path


def have_equal_weights(first_bundle, second_bundle):
    first = read_weights(first_bundle)
    second = read_weights(second_bundle)
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def flatten_json(value, prefix=""):
    """Map the path of each scalar in nested dictionaries and lists to that scalar."""
    if not isinstance(value, dict | list):
        return {prefix: value}
    scalars = {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        scalars |= flatten_json(item, f"{prefix}/{key}")
    return scalars


def assert_json_contains(actual, expected):
    """Assert that ``actual`` has every scalar of ``expected``, within the rounding differences between CPUs."""
    actual_scalars = flatten_json(actual)
    for path, expected_scalar in flatten_json(expected).items():
        assert path in actual_scalars, f"{path} is missing"
        if isinstance(expected_scalar, float):
            expected_scalar = pytest.approx(expected_scalar, rel=1e-3, abs=1e-4)
        assert actual_scalars[path] == expected_scalar, f"{path}: {actual_scalars[path]!r} != {expected_scalar!r}"


def generate_blobs(rng, shape):
    """Return a noisy image with a bright and a dark sphere, and its label with the classes 1 and 2."""
    coordinates = np.moveaxis(np.indices(shape), 0, -1)
    label = np.zeros(shape, np.uint8)
    for class_index in (1, 2):
        center = rng.uniform(0.25, 0.75, len(shape)) * shape
        label[np.linalg.norm(coordinates - center, axis=-1) < 0.27 * min(shape)] = class_index
    image = np.array([100, 180, 30])[label] + rng.normal(0, 6, shape)
    return image.clip(0, 255).astype(np.uint8), label


def encode_binary_mask(label):
    return (label == 1).astype(np.uint8)


def write_image_dataset(directory, case_count=6, shape=(32, 40), encode_mask=encode_binary_mask, mask_suffix="png"):
    """Write ``images/c<index>.png`` and their masks in ``labels/``, and return ``directory``."""
    rng = np.random.default_rng(0)
    for index in range(case_count):
        image, label = generate_blobs(rng, shape)
        write_image(directory / "images" / f"c{index}.png", image)
        write_image(directory / "labels" / f"c{index}.{mask_suffix}", encode_mask(label))
    return directory
