"""What a dataset declares decides its plan, and no guess depends on one pixel or one case."""

import json
import logging

import numpy as np
import pytest
import torch
from helpers import write_image, write_volume
from planning import CASE_COUNT, plan_dataset

from evseg.data import (
    apply_white_level,
    compute_case_statistics,
    create_classification_plan,
    create_plan,
    find_labeled_cases,
    read_class_directories,
)
from evseg.data.description import read_dataset_description
from evseg.data.split import Split
from evseg.io.scan import Scan
from evseg.transforms.preprocessing import Preprocess, normalize_uint8
from evseg.utils.errors import UserError


def draw_squares(corners, size=48, side=8):
    mask = np.zeros((size, size), int)
    for value, (row, column) in enumerate(corners, 1):
        mask[row : row + side, column : column + side] = value
    return mask


def draw_scattered(index, rng):
    return np.rot90(draw_squares([(4, 4), rng.integers(14, 40, 2)]), index)


def draw_left_and_right(_, rng):
    row, column = rng.integers(0, 24, 2)
    return draw_squares([(row, column), (row, column + 16)])


def draw_chiral_shapes(index, rng):
    shape = np.tri(16, dtype=int)
    row, column = rng.integers(0, 32, 2)
    return np.pad(2 * shape[:, ::-1] if index % 2 else shape, [(row, 32 - row), (column, 32 - column)])


def render_gray(mask, rng):
    return np.uint8(60 + 110 * (mask > 0) + rng.integers(0, 20, mask.shape))


def render_color(mask, rng):
    return render_gray(mask, rng)[..., None] + np.uint8([50, 0, 30])


@pytest.mark.parametrize(
    ("draw_mask", "names", "expected"),
    [
        (draw_scattered, ["gland", "lumen"], True),
        (draw_scattered, ["LeftLung", "RightLung"], False),
        (draw_left_and_right, ["a", "b"], False),
        (lambda index, rng: draw_squares([(5 * index, 2)]), ["a", "b"], False),
        (draw_chiral_shapes, ["a", "b"], False),
    ],
)
def test_color_images_are_mirrored_unless_classes_have_sides(draw_mask, names, expected, tmp_path):
    def generate_case(index, rng):
        mask = draw_mask(index, rng)
        return render_color(mask, rng), mask

    plan = plan_dataset(tmp_path, generate_case, {"labels": dict(enumerate(["background", *names]))})
    assert (plan.intensity, plan.mirror) == ("rgb", expected)


@pytest.mark.parametrize(
    ("colored_count", "region", "channels"), [(1, np.s_[:3, :3], 1), (1, np.s_[:], 1), (CASE_COUNT, np.s_[:3, :3], 3)]
)
def test_color_markers_and_one_color_image_do_not_enable_mirroring(colored_count, region, channels, tmp_path):
    images = []

    def generate_case(index, rng):
        mask = draw_scattered(index, rng)
        images.append(np.dstack([render_gray(mask, rng)] * 3))
        if index < colored_count:
            images[-1][region][..., 2] = 0
        return images[-1], mask

    plan = plan_dataset(tmp_path, generate_case)
    assert (plan.channels, plan.mirror) == (channels, False)
    assert Preprocess(plan=plan)(Scan(np.moveaxis(images[0], -1, 0))).shape == (channels, 48, 48)


def test_explicit_mirror_is_obeyed_and_each_guess_is_logged(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("evseg"), "propagate", True)
    with caplog.at_level(logging.INFO, "evseg"):
        plan = plan_dataset(tmp_path, lambda index, rng: (render_gray(MASK[..., 4], rng), MASK[..., 4]), mirror=True)
    assert plan.mirror
    assert "mirror = True (--plan::mirror)" in caplog.text
    for key in ("masks", "channels", "intensity", "scale"):
        assert any(message.startswith(f"Plan: {key} = ") and "guessed" in message for message in caplog.messages)


MASK = np.pad(np.ones((6, 6, 4), int), [(5, 5), (5, 5), (2, 2)])
GENERATORS = {
    "ct": lambda rng: np.where(MASK, 60, -1000) + rng.normal(0, 20, MASK.shape),
    "padded_ct": lambda rng: np.where(np.indices(MASK.shape)[0] < 3, -3024, rng.normal(40, 20, MASK.shape)),
    "airless_ct": lambda rng: 60 * MASK + rng.normal(0, 20, MASK.shape),
    "phase": lambda rng: rng.uniform(-4096, 4095, MASK.shape),
    "narrow_phase": lambda rng: rng.uniform(-1000, 1000, MASK.shape),
    "pet": lambda rng: rng.gamma(4, 0.25, MASK.shape) + MASK,
    "one_dark_voxel": lambda rng: np.where(np.indices(MASK.shape).sum(0) == 0, -1000, rng.normal(300, 20, MASK.shape)),
}


def plan_volumes(directory, modalities, channel_names=None, **options):
    def generate_case(_, rng):
        return np.stack([GENERATORS[name](rng) for name in modalities], -1).astype(np.float32), MASK

    description = channel_names and {"channel_names": dict(enumerate(channel_names))}
    return plan_dataset(directory, generate_case, description, case_count=4, **options)


@pytest.mark.parametrize(
    ("modalities", "channel_names", "expected"),
    [
        (["ct"], None, "ct"),
        (["padded_ct"], None, "ct"),
        (["ct", "pet"], None, ["ct", "mri"]),
        (["phase"], None, "mri"),
        (["narrow_phase"], None, "mri"),
        (["one_dark_voxel"], None, "mri"),
        (["airless_ct"], ["CT"], "ct"),
        (["ct"], ["phase"], "mri"),
        (
            ["pet", "airless_ct", "pet", "pet"],
            ["PET", "ct", "noNorm", "rescale_to_0_1"],
            ["mri", "ct", "none", "minmax"],
        ),
    ],
)
def test_normalization_is_declared_or_guessed_for_each_channel(modalities, channel_names, expected, tmp_path):
    assert plan_volumes(tmp_path, modalities, channel_names).intensity == expected


def test_each_channel_is_normalized_by_its_own_scheme(tmp_path):
    plan = plan_volumes(tmp_path, ["ct", "pet", "pet", "pet"], ["CT", "PET", "noNorm", "rescale_to_0_1"])
    rng = np.random.default_rng(1)
    pixels = np.stack([GENERATORS[name](rng) for name in ("ct", "pet", "pet", "pet")]).astype(np.float32)
    image = Preprocess(plan=plan)(Scan(pixels, np.eye(4), (1, 1, 1))).numpy()
    np.testing.assert_allclose(image[0], (pixels[0].clip(*plan.clip[0]) - plan.mean[0]) / plan.std[0], atol=1e-5)
    assert (image[1].mean(), image[1].std()) == pytest.approx((0, 1), abs=1e-4)
    np.testing.assert_array_equal(image[2], pixels[2])
    assert (image[3].min(), image[3].max()) == (0, 1)


def test_explicit_intensity_gets_its_own_statistics(tmp_path):
    assert plan_volumes(tmp_path / "a", ["airless_ct"], intensity="ct").mean == pytest.approx([60], abs=3)
    plan = plan_volumes(tmp_path / "b", ["ct"], ["CT"], intensity="mri")
    assert (plan.mean, plan.std, plan.clip) == ([0], [1], None)


def test_wrong_channel_count_is_refused(tmp_path):
    with pytest.raises(UserError, match="declares the channels CT, PET, but the images have 1"):
        plan_volumes(tmp_path, ["ct"], ["CT", "PET"])


@pytest.mark.parametrize("tint", [[1], [1, 0.5, 0.8]])
def test_16_bit_images_share_one_scale(tint, tmp_path):
    def create_image(level):
        return np.uint16(np.full((48, 48, 1), level) * tint).squeeze()

    def generate_case(index, rng):
        image = create_image([1000, 4000][index % 2])
        image[0, 0] = 65535 if index == 0 else index
        return image, draw_scattered(index, rng)

    plan = plan_dataset(tmp_path, generate_case)
    assert plan.white_level == 4095
    dim, bright, bright_uint8_image = (
        Preprocess(plan=plan)(Scan(np.moveaxis(np.atleast_3d(image), -1, 0)))[0, 0, 0] * plan.std[0] + plan.mean[0]
        for image in (create_image(1000), create_image(4000), np.uint8(create_image(249)))
    )
    assert (dim, bright, bright_uint8_image) == pytest.approx((1000 / 4095, 4000 / 4095, 4000 / 4095), abs=1e-3)


def test_16_bit_classes_keep_their_brightness_in_training_and_inference(tmp_path):
    for name, level in (("dim", 1000), ("bright", 4000)):
        for index in range(3):
            write_image(tmp_path / name / f"{index}.png", np.full((8, 8), level + index, np.uint16))
    source = read_class_directories(tmp_path, size=8)
    plan = create_classification_plan(source)
    images = apply_white_level(source, plan=plan).images
    assert images[:, 0, 0, 0].tolist() == [249, 249, 249, 62, 62, 62]
    predicted_input = Preprocess(plan=plan)(Scan(np.full((1, 8, 8), 1000, np.uint16)))
    torch.testing.assert_close(predicted_input, normalize_uint8(torch.from_numpy(images[3]), plan))


@pytest.mark.parametrize(("transform", "expected"), [(np.fliplr, False), (np.flipud, True)])
def test_classification_is_not_mirrored_if_classes_are_mirror_images(transform, expected, tmp_path):
    image = np.uint8(200 * np.tri(8))
    write_image(tmp_path / "a/0.png", image)
    write_image(tmp_path / "b/0.png", transform(image))
    assert create_classification_plan(read_class_directories(tmp_path, size=8)).mirror == expected


@pytest.mark.parametrize(("spot_side", "expected"), [(0, 0.25), (3, 1.0)])
def test_thinnest_class_sets_the_scale(spot_side, expected, tmp_path):
    def generate_case(index, rng):
        mask = draw_squares([(100, 100)], size=512, side=300)
        mask[200 : 200 + spot_side * (index == 0), 200 : 200 + spot_side] = 2
        return render_gray(mask, rng), mask

    assert plan_dataset(tmp_path, generate_case, case_count=4).scale == expected


def test_touching_instances_set_the_scale_by_their_own_width(tmp_path):
    mask = np.kron(np.arange(256).reshape(16, 16), np.ones((16, 16), int))
    plan = plan_dataset(tmp_path, lambda _, rng: (render_gray(mask, rng), mask), case_count=4, mask_kind="instances")
    assert plan.scale == 1


@pytest.mark.parametrize("labels", [{"0": "background", "3": "7"}, {"background": 0, "7": 3}])
def test_declared_classes_are_read_in_either_direction(labels, tmp_path):
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels, "modality": {"1": "T2", "0": "CT"}}))
    assert read_dataset_description(tmp_path) == ({0: "background", 3: "7"}, ["CT", "T2"], {})


@pytest.mark.parametrize(("stripe_width", "scale_range"), [(2, (1, 1)), (100, (0.125, 0.5))])
def test_only_wide_structures_are_downscaled(stripe_width, scale_range, tmp_path):
    mask = np.abs(np.indices((400, 400))[0] - 199.5) < stripe_width / 2
    plan = plan_dataset(tmp_path, lambda index, rng: (np.uint8(100 * mask + index), mask), case_count=4)
    assert scale_range[0] <= plan.scale <= scale_range[1]


def test_thick_slice_axis_is_not_downsampled_first(tmp_path):
    mask = draw_squares([(4, 4), (20, 20)], size=40)[..., None].repeat(8, 2).astype(np.uint8)
    for index in range(4):
        for name, array in ((f"imagesTr/c{index}_0000", mask + index), (f"imagesTr/c{index}_0001", ~mask)):
            write_volume(tmp_path / f"{name}.nii", array, np.diag([0.5, 0.5, 4, 1]))
        write_volume(tmp_path / f"labelsTr/c{index}.nii", mask, np.diag([0.5, 0.5, 4, 1]))
    (tmp_path / "dataset.json").write_text('{"labels": {"background": 0, "a": 1, "b": 2}}')
    cases = find_labeled_cases(tmp_path)
    statistics = compute_case_statistics(cases)
    plan = create_plan(statistics, split=Split(train=cases), dataset_dir=tmp_path)
    assert (plan.channels, plan.class_names, plan.spacing) == (2, ["background", "a", "b"], [0.5, 0.5, 4])
    assert plan.strides[0] == [2, 2, 1]
    assert not (plan.patch % np.prod(plan.strides, 0)).any()
    assert create_plan(statistics, split=Split(train=cases), dataset_dir=tmp_path, spatial_dims=2).patch[2] == 1


def test_undeclared_ct_is_recognized_by_its_air(tmp_path):
    mask = draw_squares([(4, 4)], size=16)[..., None].repeat(16, 2)

    def generate_case(index, rng):
        return np.where(mask, rng.integers(100, 200, mask.shape), -1000).astype(np.int16), mask

    plan = plan_dataset(tmp_path, generate_case, case_count=4)
    assert plan.intensity == "ct"
    assert plan.mean == pytest.approx([150], abs=5)


def test_patch_option_is_rounded_to_the_total_stride(tmp_path):
    def generate_case(index, rng):
        return rng.integers(0, 256, (48, 48), np.uint8), draw_squares([(4, 4)])

    assert plan_dataset(tmp_path, generate_case, case_count=4, patch=[33, 31]).patch == [32, 32]
    with pytest.raises(UserError, match=r"plan::patch=\[32\] must list 2 sizes"):
        plan_dataset(tmp_path, generate_case, case_count=4, patch=[32])
