"""The preset and the data decide the network, the patch, the batch and the run length."""

import numpy as np
import pytest
from planning import plan_dataset

from evseg.networks.factory import create_network_config
from evseg.plan import Plan
from evseg.utils.errors import UserError

THICK = (1, 1, 8)


def plan_gray_data(directory, shape, width=40, **options):
    mask = np.zeros(shape, np.uint8)
    mask[10 : 10 + width] = 1
    return plan_dataset(directory, lambda index, _: (50 * mask + index, mask), case_count=4, **options)


@pytest.mark.parametrize(
    ("shape", "options", "architecture", "slice_axis"),
    [
        ((128, 128), {}, "resnet_unet", None),
        ((128, 128), {"allows_pretrained": False}, "dynunet", None),
        ((128, 128), {"width": 2}, "dynunet", None),
        ((64, 64), {}, "dynunet", None),
        ((128, 128, 8), {"spacing": THICK}, "resnet_unet", 2),
        ((128, 8, 128), {"spacing": (1, 8, 1)}, "resnet_unet", 1),
        ((128, 128, 8), {}, "dynunet", None),
        ((128, 128, 8), {"architecture": "resnet_unet"}, "resnet_unet", 2),
        ((128, 128, 8), {"spacing": THICK, "architecture": "dynunet"}, "dynunet", None),
        ((128, 128, 8), {"spacing": THICK, "spatial_dims": 3}, "dynunet", None),
        ((128, 128, 8), {"spacing": THICK, "patch": [64, 64, 8]}, "dynunet", None),
        ((128, 128, 8), {"spacing": THICK, "preset": "gpu"}, "dynunet", None),
    ],
)
def test_gray_images_and_thick_slices_use_the_pretrained_encoder(shape, options, architecture, slice_axis, tmp_path):
    plan = plan_gray_data(tmp_path, shape, **{"allows_pretrained": True} | options)
    assert (plan.architecture, plan.slice_axis) == (architecture, slice_axis)


@pytest.mark.parametrize(
    ("allows_convnext", "width", "expected"),
    [(True, 40, "convnext_unet"), (True, 2, "resnet_unet"), (False, 40, "resnet_unet")],
)
def test_color_images_use_the_convnext_unless_a_class_is_thin(allows_convnext, width, expected, tmp_path):
    mask = np.zeros((128, 128), np.uint8)
    mask[10 : 10 + width] = 1

    def generate_case(_, rng):
        return rng.integers(0, 255, (*mask.shape, 3), np.uint8), mask

    assert plan_dataset(tmp_path, generate_case, case_count=4, allows_convnext=allows_convnext).architecture == expected


@pytest.mark.parametrize("architecture", ["convnext_unet", "resnet_unet", "dynunet"])
def test_inherited_architecture_is_kept_for_small_gray_images(architecture, tmp_path):
    parent = Plan(
        channels=3, class_names=["a", "b"], mean=[0] * 3, std=[1] * 3, patch=[64, 64], architecture=architecture
    )
    assert plan_gray_data(tmp_path, (64, 64), inherited_plan=parent).architecture == architecture


def test_convnext_for_a_volume_is_refused(tmp_path):
    with pytest.raises(UserError, match="requires 2D images"):
        plan_gray_data(tmp_path, (64, 64, 8), architecture="convnext_unet")


def test_resnet_with_a_3d_patch_is_refused(tmp_path):
    with pytest.raises(UserError, match="spatial_dims=2"):
        plan_gray_data(tmp_path, (64, 64, 8), architecture="resnet_unet", spatial_dims=3)


@pytest.mark.parametrize(
    ("preset", "side", "step_count", "first_filters", "supervision_heads"),
    [("cpu", 96, 5000, 16, None), ("small_gpu", 96, 25_000, 32, 2), ("gpu", 128, 25_000, 32, 2)],
)
def test_preset_sizes_a_3d_plan(preset, side, step_count, first_filters, supervision_heads, tmp_path):
    plan = plan_gray_data(tmp_path, (140, 140, 140), preset=preset)
    assert (plan.patch, plan.batch_size, plan.epochs * plan.steps_per_epoch) == ([side] * 3, 2, step_count)
    config = create_network_config(plan)
    assert (config["filters"][0], config.get("supervision_heads")) == (first_filters, supervision_heads)
