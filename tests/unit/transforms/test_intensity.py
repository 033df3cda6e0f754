import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, NormalizeIntensityd

from evseg.plan import IMAGENET_MEAN, IMAGENET_STD
from evseg.transforms.intensity import RandColorJitter, RandIntensityJitter, RandStainJitter, RandStainJitterd
from evseg.utils.errors import UserError

IMAGE_8_BIT = np.random.default_rng(0).integers(40, 256, (3, 8, 10), np.uint8)
IMAGE = torch.from_numpy(IMAGE_8_BIT / np.float32(255))


def apply_stain_jitter(images, seed=0, mean=(0.0,), std=(1.0,), **options):
    return RandStainJitter(mean=mean, std=std, **options)(images, torch.Generator().manual_seed(seed))


def apply_in_compose(image, *preceding_transforms, seed=0, **options):
    transform = Compose([*preceding_transforms, RandStainJitterd("image", **options)]).set_random_state(seed)
    return transform({"image": image})["image"]


def test_stain_jitter_with_zero_strength_is_the_identity():
    torch.testing.assert_close(apply_stain_jitter(IMAGE[None], strength=0), IMAGE[None])


def test_stain_jitter_is_an_affine_map_in_optical_density():
    images = (0.2 + 0.3 * IMAGE).expand(200, -1, -1, -1)  # dark enough that no output is clipped at white
    input_density = -images.log().flatten(2).mT.double()
    output_density = -apply_stain_jitter(images, strength=0.2).log().flatten(2).mT.double()
    design_matrix = torch.cat([input_density, torch.ones(200, 80, 1)], 2)
    coefficients = torch.linalg.lstsq(design_matrix, output_density).solution
    torch.testing.assert_close(design_matrix @ coefficients, output_density, atol=1e-5, rtol=0)
    gain = coefficients.diagonal(dim1=1, dim2=2)
    assert gain.mean() == pytest.approx(1, abs=0.03)
    assert 0.25 < (gain - 1).abs().max() < 0.35
    assert 0.045 < coefficients[:, 0, 1].abs().max() < 0.0501
    assert 0.035 < coefficients[:, 3].abs().max() < 0.0401


def test_stain_jitter_commutes_with_normalization():
    mean = torch.tensor(IMAGENET_MEAN)[:, None, None]
    std = torch.tensor(IMAGENET_STD)[:, None, None]
    normalized = apply_stain_jitter((IMAGE[None] - mean) / std, mean=IMAGENET_MEAN, std=IMAGENET_STD)
    torch.testing.assert_close(normalized * std + mean, apply_stain_jitter(IMAGE[None]))


def test_stain_jitter_keeps_black_and_white_in_range():
    output = apply_stain_jitter(torch.tensor([0.0, 1.0]).expand(50, 3, 1, 2))
    assert 0 < output[..., 0].min() < output[..., 0].max() < 0.2
    assert 0.94 < output[..., 1].min() < output[..., 1].max() == 1


def test_color_jitter_preserves_positions():
    images = torch.zeros(50, 3, 9, 9)
    images[..., 2, 5] = 1
    output = RandColorJitter()(images, torch.Generator().manual_seed(0))
    assert (output.flatten(2).argmax(2) == 2 * 9 + 5).all()
    assert output[:, 0, 2, 5].std() > 0.2


def test_intensity_jitter_is_bounded_by_strength():
    images = torch.tensor([0.0, 1.0]).expand(100, 2, 1, 1, 2)
    output = RandIntensityJitter(strength=0.1)(images, torch.Generator().manual_seed(0))
    assert 0.09 < output[..., 0].abs().max() < 0.1001
    assert 0.09 < (output.diff() - 1).abs().max() < 0.1001


@pytest.mark.parametrize(
    ("image", "white_level"),
    [
        (IMAGE.numpy(), 1),
        (IMAGE.double(), 1),
        (IMAGE * 255, 255),
        (IMAGE_8_BIT, 255),
        (torch.from_numpy(IMAGE_8_BIT), 255),
        (IMAGE_8_BIT.astype(np.uint16) * 257, 65535),
        (MetaTensor(IMAGE * 255), 255),
    ],
)
def test_dictionary_transform_is_independent_of_type_and_value_range(image, white_level):
    original = np.asarray(image).copy()
    expected = apply_in_compose(IMAGE)
    output = apply_in_compose(image)
    assert (type(output), output.dtype) == (type(image), image.dtype)
    np.testing.assert_allclose(np.asarray(output) / white_level, expected, atol=0.51 / 255)
    np.testing.assert_array_equal(image, original)
    assert 0.005 < (expected - IMAGE).abs().mean() < 0.15


def test_interpolation_overshoot_does_not_change_the_inferred_range():
    image = IMAGE * 255
    image[0, 0, :2] = torch.tensor([-4.0, 262.0])
    torch.testing.assert_close(apply_in_compose(image), apply_in_compose(image, white_level=255))


@pytest.mark.parametrize("white_level", [1, 255])
def test_dictionary_transform_accepts_normalized_input(white_level):
    mean = [white_level * value for value in IMAGENET_MEAN]
    std = [white_level * value for value in IMAGENET_STD]
    normalize = NormalizeIntensityd("image", mean, std, channel_wise=True)
    expected = normalize({"image": apply_in_compose(IMAGE * white_level)})["image"]
    output = apply_in_compose(IMAGE * white_level, normalize, mean=mean, std=std)
    np.testing.assert_allclose(output, expected, atol=1e-4)
    with pytest.raises(UserError, match="Specify mean and std"):
        RandStainJitterd("image")(normalize({"image": IMAGE * white_level}))


def test_dictionary_transform_keeps_metadata_and_shares_parameters_between_keys():
    image = MetaTensor(IMAGE, affine=2 * torch.eye(4), meta={"filename_or_obj": "a.png"})
    image.push_applied_operation({"class": "Flip"})
    transform = RandStainJitterd(["first", "second", "missing"], allow_missing_keys=True)
    output = transform({"first": image, "second": IMAGE})
    assert output["first"].meta["filename_or_obj"] == "a.png"
    assert output["first"].applied_operations == [{"class": "Flip"}]
    assert torch.equal(output["first"].affine, image.affine)
    assert torch.equal(output["first"].as_tensor(), output["second"])


def test_dictionary_transform_follows_seed_and_prob():
    assert torch.equal(apply_in_compose(IMAGE, seed=1), apply_in_compose(IMAGE, seed=1))
    assert not torch.equal(apply_in_compose(IMAGE, seed=1), apply_in_compose(IMAGE, seed=2))
    assert torch.equal(apply_in_compose(IMAGE, prob=0), IMAGE)
    transform = RandStainJitterd("image", prob=0.25).set_random_state(0)
    assert 35 < sum(not torch.equal(transform({"image": IMAGE})["image"], IMAGE) for _ in range(200)) < 65


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (IMAGE.movedim(0, -1), {}, "1 or 3 channels"),
        (IMAGE[0], {}, "EnsureChannelFirstd"),
        ("a.png", {}, "LoadImaged"),
        (IMAGE, {"mean": 0.5}, "specified together"),
        (IMAGE, {"mean": 0.5, "std": 0}, "std must be positive"),
        (IMAGE, {"mean": [0, 0], "std": 1}, "mean has 2 values"),
    ],
)
def test_dictionary_transform_rejects_invalid_input(image, options, message):
    with pytest.raises(UserError, match=message):
        RandStainJitterd("image", **options)({"image": image})
