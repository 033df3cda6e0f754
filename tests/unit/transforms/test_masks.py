import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, EnsureChannelFirstd, LoadImaged
from PIL import Image

from evseg.transforms.instances import InstanceCoreTargetd, compute_core_target
from evseg.transforms.masks import DecodeMaskd
from evseg.utils.errors import UserError

INSTANCES = np.zeros((24, 40), np.uint8)
INSTANCES[4:20, 5:17] = 1
INSTANCES[4:20, 17:35] = 2
FOREGROUND = (INSTANCES > 0).astype(np.uint8)
COLORS = np.array([(0, 0, 0), (200, 0, 0), (200, 0, 1)], np.uint8)
COLOR_MASK = np.moveaxis(COLORS[INSTANCES], -1, 0)
MASK_IMAGES = {
    "0_1.png": Image.fromarray(FOREGROUND),
    "0_255.png": Image.fromarray(FOREGROUND * 255),
    "1_bit.png": Image.fromarray(FOREGROUND > 0),
    "16_bit.png": Image.fromarray(FOREGROUND.astype(np.uint16) * 65535),
    "instances.bmp": Image.fromarray(INSTANCES),
    "palette.png": Image.fromarray(FOREGROUND * 255).convert("P"),
    "gray_rgb.bmp": Image.fromarray(FOREGROUND * 255).convert("RGB"),
    "gray_alpha.png": Image.fromarray(FOREGROUND * 255).convert("LA"),
    "color.png": Image.fromarray(COLORS[INSTANCES]),
    "transparent.png": Image.fromarray(np.dstack([np.full((24, 40, 3), 255, np.uint8), FOREGROUND * 255])),
    "compressed.jpg": Image.fromarray(FOREGROUND * 255),
}


@pytest.mark.parametrize("file_name", MASK_IMAGES)
def test_default_decodes_each_format_loaded_by_monai(file_name, tmp_path):
    MASK_IMAGES[file_name].save(tmp_path / file_name)
    transform = Compose([LoadImaged("label"), EnsureChannelFirstd("label"), DecodeMaskd("label")])
    label = transform({"label": tmp_path / file_name})["label"]
    np.testing.assert_array_equal(label, FOREGROUND.T[None])
    assert label.dtype == torch.float32
    assert label.meta["filename_or_obj"].endswith(file_name)


@pytest.mark.parametrize("convert", [np.array, torch.tensor, MetaTensor])
def test_class_values_and_ignore_value_of_a_volume(convert):
    mask = convert(np.array([0, 7, 3, 255], np.uint8).reshape(1, 2, 2, 1))
    label = Compose([DecodeMaskd("label", values=[0, 3, 7], ignore_value=255)])({"label": mask})["label"]
    assert type(label) is type(mask)
    assert label.flatten().tolist() == [0, 2, 1, -1]
    assert mask.flatten().tolist() == [0, 7, 3, 255]


def test_class_values_may_be_colors():
    label = DecodeMaskd("label", values=COLORS.tolist())({"label": COLOR_MASK})["label"]
    np.testing.assert_array_equal(label[0], INSTANCES)


@pytest.mark.parametrize("value", [0, 1, 255])
def test_constant_mask(value):
    label = DecodeMaskd("label")({"label": np.full((1, 4, 4), value)})["label"]
    assert np.unique(label).tolist() == [min(value, 1)]


@pytest.mark.parametrize("mask", [INSTANCES[None] * 7, COLOR_MASK])
@pytest.mark.parametrize("crop", [np.s_[..., :, :], np.s_[..., 4:20, 5:35]], ids=["full", "without_background"])
def test_instances_key_preserves_touching_instances(mask, crop):
    transform = Compose([DecodeMaskd("label", instances_key="instances"), InstanceCoreTargetd("instances", margin=2)])
    output = transform({"label": mask[crop]})
    np.testing.assert_array_equal(output["label"][0], FOREGROUND[crop])
    np.testing.assert_array_equal(output["instances"][0], INSTANCES[crop])
    np.testing.assert_array_equal(output["cores"][0], compute_core_target(INSTANCES[crop], 2))


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        (MetaTensor(INSTANCES[None], meta={"filename_or_obj": "a.png"}), {"values": [0, 1]}, r"a\.png.*\{0, 1, 2\}"),
        (np.stack([1 - FOREGROUND, FOREGROUND]), {}, "one-hot"),
        (np.full((1, 2, 2), np.nan), {}, "NaN"),
        (INSTANCES, {}, "EnsureChannelFirstd"),
        (INSTANCES[None], {"kind": "classes"}, "values must be specified"),
        (INSTANCES[None], {"kind": "semantic"}, "kind must be one of"),
        (INSTANCES[None], {"values": [0, 1, 1]}, "no duplicates"),
        (INSTANCES[None], {"ignore_value": "255"}, "ignore_value: expected an integer"),
    ],
)
def test_invalid_input_is_rejected(mask, options, message):
    with pytest.raises(UserError, match=message):
        DecodeMaskd("label", **options)({"label": mask})
