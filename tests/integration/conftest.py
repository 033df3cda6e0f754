"""Tiny models that are trained once for each test session. Tests must not modify them."""

import gzip
import shutil

import numpy as np
import pytest
from helpers import (
    FORMAT1_DIRECTORY,
    GRAYSCALE_BUNDLE_OPTIONS,
    TINY_GENERIC_OPTIONS,
    TINY_GLAS_OPTIONS,
    run_step,
    write_image,
)
from scipy.io import savemat

MNIST_FILE_NAMES = {
    "train": ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"),
    "test": ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"),
}
CIFAR10_BATCH_NAMES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]


@pytest.fixture(scope="session")
def gland_bundle(gland_dataset, tmp_path_factory):
    options = TINY_GLAS_OPTIONS | {"epochs": 3, "steps_per_epoch": 40, "learning_rate": 0.02}
    options["controller::decisions"] = 4
    return run_step("glas_segmentation", "train", gland_dataset, tmp_path_factory.mktemp("gland_bundle"), **options)


@pytest.fixture(scope="session")
def volume_bundle(volume_dataset, tmp_path_factory):
    options = TINY_GENERIC_OPTIONS | {"steps_per_epoch": 60, "learning_rate": 0.03, "plan::batch_size": 2}
    options["controller::decisions"] = 3
    return run_step("segmentation", "train", volume_dataset, tmp_path_factory.mktemp("volume_bundle"), **options)


@pytest.fixture(scope="session")
def grayscale_bundle(grayscale_dataset, tmp_path_factory):
    output_dir = tmp_path_factory.mktemp("grayscale_bundle")
    return run_step("segmentation", "train", grayscale_dataset, output_dir, **GRAYSCALE_BUNDLE_OPTIONS)


@pytest.fixture
def copy_format1_bundle(tmp_path):
    """Return a function that copies a format-1 bundle by name, so that no test can modify the stored one."""
    return lambda name: shutil.copytree(FORMAT1_DIRECTORY / "bundles" / name, tmp_path / "format1" / name)


def generate_labeled_images(count, channels, size, seed):
    """Return noise images whose brightness encodes the class, and their labels."""
    labels = np.arange(count, dtype=np.uint8) % 10
    noise = np.random.default_rng(seed).integers(0, 25, (count, channels, size, size), np.uint8)
    return noise + 25 * labels[:, None, None, None], labels


def encode_idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


@pytest.fixture(scope="session")
def benchmark_root(gland_dataset, tmp_path_factory):
    """Generated files in the formats of MNIST, CIFAR-10, SVHN and GlaS, and stand-ins for the other experiments."""
    root = tmp_path_factory.mktemp("benchmarks")
    (root / "glas").symlink_to(gland_dataset)
    for name in ("mnist", "cifar10", "svhn"):
        (root / name).mkdir()
    for seed, (split, count) in enumerate((("train", 60), ("test", 20))):
        for name, array in zip(MNIST_FILE_NAMES[split], generate_labeled_images(count, 1, 28, seed), strict=True):
            (root / "mnist" / name).write_bytes(gzip.compress(encode_idx(array.squeeze())))
    for seed, name in enumerate(CIFAR10_BATCH_NAMES):
        images, labels = generate_labeled_images(10, 3, 32, seed)
        (root / "cifar10" / f"{name}.bin").write_bytes(np.column_stack([labels, images.reshape(10, -1)]).tobytes())
    for seed, (split, count) in enumerate((("train", 50), ("test", 20)), start=10):
        images, labels = generate_labeled_images(count, 3, 32, seed)
        arrays = {"X": images.transpose(2, 3, 1, 0), "y": np.where(labels, labels, 10)[:, None]}
        savemat(root / "svhn" / f"{split}_32x32.mat", arrays)
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            write_image(root / "many_classes" / split / str(label) / f"{index}.png", image.transpose(1, 2, 0))
    (root / "kvasir").symlink_to(gland_dataset)
    return root
