import numpy as np
import pytest
import torch
from helpers import write_image, write_volume
from monai.transforms import Compose, LoadImaged

from evseg.io.scan import Scan
from evseg.plan import Plan
from evseg.transforms import LoadScand, Preprocessd
from evseg.transforms.preprocessing import Preprocess, resize
from evseg.utils.errors import UserError

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 12, 20), np.uint8)


def create_plan(channels=3, **fields):
    defaults = {"class_names": ["a", "b"], "mean": [0.5] * channels, "std": [0.25] * channels, "patch": [8, 8]}
    return Plan(channels=channels, **defaults | fields)


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS.astype(np.uint16) * 257, PIXELS[:1]], ids=["8", "16", "gray"])
def test_rgb_normalization_does_not_depend_on_encoding(pixels):
    expected = (PIXELS[: len(pixels)] / 255 - 0.5) / 0.25
    image = Preprocess(plan=create_plan())(Scan(pixels))
    np.testing.assert_allclose(image, np.broadcast_to(expected, PIXELS.shape), atol=1e-5)


def test_ct_is_clipped_and_mri_is_standardized():
    scan = Scan(np.array([[[-1000, 0], [50, 3000]]], np.int16))
    ct_plan = create_plan(1, intensity="ct", clip=[-100, 100], mean=[50], std=[50])
    assert Preprocess(plan=ct_plan)(scan).flatten().tolist() == [-3, -1, 0, 1]
    image = Preprocess(plan=create_plan(1, intensity="mri", mean=[0], std=[1]))(scan)
    assert (float(image.mean()), float(image.std(correction=0))) == pytest.approx((0, 1), abs=1e-5)


@pytest.mark.parametrize(
    ("file_spacing", "pixel_size", "expected_shape"),
    [(None, None, (6, 10)), ((0.002, 0.001), None, (12, 10)), ((0.002, 0.001), 0.5, (3, 5))],
)
def test_pixel_size_option_overrides_file_spacing(file_spacing, pixel_size, expected_shape):
    preprocess = Preprocess(plan=create_plan(scale=0.5, spacing=[0.001, 0.001]), pixel_size=pixel_size)
    assert preprocess(Scan(PIXELS, spacing=file_spacing)).shape[1:] == expected_shape


@pytest.mark.parametrize(
    ("scan", "message"),
    [
        (Scan(PIXELS[:2]), "has 2 channels, but the model was trained on 3"),
        (Scan(PIXELS[None], np.eye(4)), "is 3D, but the model requires 2D"),
        (Scan(PIXELS, spacing=(0.35, 0.35)), "declares a pixel size of 350 micrometres"),
    ],
)
def test_incompatible_scan_is_rejected(scan, message):
    with pytest.raises(UserError, match=f"case.tif: {message}"):
        Preprocess(plan=create_plan(spacing=[0.001, 0.001]))(scan, "case.tif")


def test_downsampling_is_antialiased():
    stripes = (torch.arange(64) % 4 == 0).float().expand(1, 1, 64, 64)
    torch.testing.assert_close(resize(stripes, (16, 16))[..., 1:-1], torch.full((1, 1, 16, 14), 0.25))


def test_image_from_monai_loader_equals_image_from_scan_loader(tmp_path):
    data = {"image": write_image(tmp_path / "image.png", np.moveaxis(PIXELS, 0, -1))}
    preprocess = Preprocessd("image", create_plan(scale=0.5))
    expected = Compose([LoadScand("image"), preprocess])(data)
    load_image = LoadImaged("image", ensure_channel_first=True, reader="PILReader", reverse_indexing=False)
    actual = Compose([load_image, preprocess])(data)
    torch.testing.assert_close(actual["image"], expected["image"])
    assert (actual["image"].shape, actual["image_scan"].shape) == ((3, 6, 10), (12, 20))


def test_volume_from_monai_loader_is_reoriented_and_resampled(tmp_path):
    volume = np.random.default_rng(0).random((4, 6, 8), np.float32)
    canonical_path = write_volume(tmp_path / "canonical.nii", volume, np.diag([1.0, 1, 2, 1]))
    flipped_path = write_volume(tmp_path / "flipped.nii", volume[::-1], np.diag([-1.0, 1, 2, 1]))
    plan = create_plan(1, spatial_dims=3, intensity="mri", patch=[4, 4, 4], spacing=[1, 1, 1])
    preprocess = Preprocessd("image", plan)
    expected = Compose([LoadScand("image"), preprocess])({"image": canonical_path})
    actual = Compose([LoadImaged("image", ensure_channel_first=True), preprocess])({"image": flipped_path})
    torch.testing.assert_close(actual["image"], expected["image"])
    assert (actual["image"].shape, actual["image_spacing"]) == ((1, 4, 6, 16), (1, 1, 2))


def test_volume_without_affine_is_rejected():
    with pytest.raises(UserError, match="MetaTensor with an affine"):
        Preprocessd("image", create_plan(1, patch=[4, 4, 4]))({"image": torch.zeros(1, 4, 4, 4)})
