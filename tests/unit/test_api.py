import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from monai.inferers import SimpleInferer
from monai.transforms import Compose
from PIL import Image

import evseg
from evseg import api
from evseg.plan import Plan
from evseg.transforms.postprocessing import EvidentialActivationsd
from evseg.transforms.preprocessing import LoadScand, Preprocessd
from evseg.utils.errors import UserError


class ThresholdNetwork(torch.nn.Module):
    """Dark pixels are foreground."""

    def forward(self, image):
        return torch.cat([image[:, :1], -image[:, :1]], 1)


@pytest.fixture
def load_model(monkeypatch):
    def load(spatial_dims, channels):
        statistics = {"mean": [0.5] * channels, "std": [0.25] * channels}
        plan = Plan(channels=channels, class_names=["bright", "dark"], patch=[8] * spatial_dims, **statistics)
        config = {
            "device": torch.device("cpu"),
            "network": ThresholdNetwork(),
            "novelty_network": "@network",
            "inferer": SimpleInferer(),
            "head": None,
            "calibration": None,
            "plan": plan.model_dump(),
            "preprocessing": Compose([LoadScand(keys="image"), Preprocessd(keys="image", plan=plan)]),
            "postprocessing": Compose([EvidentialActivationsd(keys="pred", plan=plan)]),
        }
        monkeypatch.setattr(api, "create_inference_parser", lambda *_: ConfigParser(config))
        return evseg.load()

    return load


def test_array_and_file_give_the_same_mask(load_model, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "x.png")
    model = load_model(2, 3)
    for image in (pixels, pixels[..., 0], tmp_path / "x.png", str(tmp_path / "x.png")):
        np.testing.assert_array_equal(model(image).seg, pixels[..., 0] < 128)


def test_transparent_pixels_are_white(load_model):
    pixels = np.zeros((5, 7, 4), np.uint8)
    pixels[:2, :, 3] = 255
    np.testing.assert_array_equal(load_model(2, 3)(pixels).seg, pixels[..., 3] > 0)


def test_volume_keeps_its_axes(load_model):
    volume = np.random.default_rng(0).integers(0, 256, (4, 5, 6), np.uint8)
    affine = np.array([[0.0, 0, 1, 0], [-1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]])
    np.testing.assert_array_equal(load_model(3, 1)(volume, affine).seg, volume < 128)


@pytest.mark.parametrize(
    ("shape", "affine", "message"),
    [
        ((4, 4), np.eye(4), r"image has shape \(4, 4\)"),
        ((4, 4, 4), None, "affine is required"),
        ((4, 4, 4), np.eye(3), r"affine must have shape \(4, 4\)"),
        ((4, 4, 4, 2), np.eye(4), "2 channels"),
    ],
)
def test_invalid_arrays_raise_user_error(shape, affine, message, load_model):
    with pytest.raises(UserError, match=message):
        load_model(3, 1)(np.zeros(shape, np.uint8), affine)
