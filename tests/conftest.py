"""Generated datasets. tests/integration/conftest.py trains models on them."""

import numpy as np
import pytest
from helpers import generate_blobs, read_image, write_image_dataset, write_volume
from hypothesis import settings
from report_page import browser, page  # noqa: F401

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def gland_dataset(tmp_path_factory):
    """36 training and 4 test images in the GlaS layout."""
    from evseg.data.synthetic import write_glands

    return write_glands(tmp_path_factory.mktemp("gland_dataset"), train=36, test=4, shape=(112, 144))


@pytest.fixture(scope="session")
def gland_image(gland_dataset):
    return read_image(gland_dataset / "testA_1.bmp")


@pytest.fixture(scope="session")
def grayscale_dataset(tmp_path_factory):
    """8 grayscale images with binary masks."""
    return write_image_dataset(tmp_path_factory.mktemp("grayscale_dataset"), case_count=8)


@pytest.fixture(scope="session")
def volume_dataset(tmp_path_factory):
    """12 volumes in the Decathlon layout, with the class values 0, 3 and 7."""
    directory = tmp_path_factory.mktemp("volume_dataset")
    rng = np.random.default_rng(0)
    for index in range(12):
        image, label = generate_blobs(rng, (18, 20, 16 + index % 3))
        write_volume(directory / "imagesTr" / f"v{index}.nii.gz", image, np.eye(4))
        write_volume(directory / "labelsTr" / f"v{index}.nii.gz", np.array([0, 3, 7], np.uint8)[label], np.eye(4))
    (directory / "dataset.json").write_text('{"labels": {"0": "background", "3": "bright", "7": "dark"}}')
    return directory
