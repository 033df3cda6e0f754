import pytest
import torch

from evseg.inferers.sliding_window import FlipSlidingWindowInferer, get_inferer_settings
from evseg.utils import device
from evseg.utils.errors import UserError


class RecordingIdentity:
    def __init__(self, accepts_any_size=False):
        self.accepts_any_size = accepts_any_size
        self.input_shapes = []

    def __call__(self, images):
        self.input_shapes.append(tuple(images.shape))
        return images


def test_windows_equal_a_single_pass():
    network = torch.nn.Conv2d(1, 2, 1)
    images = torch.randn(1, 1, 50, 9)
    inferer = FlipSlidingWindowInferer(roi_size=(16, 16), precision="float32")
    torch.testing.assert_close(inferer(images, network), network(images))


@pytest.mark.parametrize(
    ("accepts_any_size", "max_pixels", "expected_window"),
    [(False, 2400, (8, 8)), (True, 2400, (40, 60)), (True, 1024, (32, 32))],
)
def test_window_size_depends_on_network_and_pixel_limit(accepts_any_size, max_pixels, expected_window):
    network = RecordingIdentity(accepts_any_size)
    FlipSlidingWindowInferer(roi_size=(8, 8), max_single_pass_pixels=max_pixels)(torch.rand(1, 1, 40, 60), network)
    assert {shape[2:] for shape in network.input_shapes} == {expected_window}


@pytest.mark.parametrize("shape", [(2, 1, 6, 7), (1, 1, 4, 5, 6), (1, 1, 400, 400)])
def test_flips_average_every_axis_combination(shape):
    images = torch.rand(shape)
    first_corner = torch.zeros(shape[2:])
    first_corner.view(-1)[0] = 1
    logits = FlipSlidingWindowInferer(flips=True, precision="float32")(images, lambda views: views + first_corner)
    expected = images.clone()
    expected[(..., *(slice(None, None, size - 1) for size in shape[2:]))] += 0.5 ** len(shape[2:])
    torch.testing.assert_close(logits, expected)


def test_zoomed_views_are_aligned_with_the_input():
    ramp = torch.arange(39.0)[:, None] + 2 * torch.arange(60.0)
    network = RecordingIdentity()
    logits = FlipSlidingWindowInferer(flips=True, zooms=[0.5, 1.5], precision="float32")(ramp[None, None], network)
    assert network.input_shapes == [(2, 1, 20, 30), (2, 1, 60, 90)]
    torch.testing.assert_close(logits[0, 0, 3:-3, 3:-3], ramp[3:-3, 3:-3], atol=0.1, rtol=0)


def test_bfloat16_logits_are_returned_in_float32(monkeypatch):
    monkeypatch.setattr(device, "supports_bfloat16", lambda _: True)
    logits = FlipSlidingWindowInferer()(torch.randn(4, 3), torch.nn.Linear(3, 2))
    assert logits.dtype == torch.float32
    assert torch.equal(logits, logits.bfloat16().float())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zooms": [0.8]}, "multiples of 0.25"),
        ({"zooms": []}, "multiples of 0.25"),
        ({"precision": "half"}, "precision must be one of"),
        ({"flips": True, "supports_flips": False}, "plan::mirror"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(UserError, match=message):
        FlipSlidingWindowInferer(**options)


def test_settings_include_zooms_only_with_flips():
    inferer = FlipSlidingWindowInferer(zooms=[0.75, 1.25], roi_size=(8, 8), max_single_pass_pixels=99)
    windows = {"roi_size": [8, 8], "max_single_pass_pixels": 99}
    assert get_inferer_settings(inferer.with_flips(True)) == {"flips": True, "zooms": [0.75, 1.25]} | windows
    assert get_inferer_settings(inferer) == {"flips": False, "zooms": [1.0]} | windows
