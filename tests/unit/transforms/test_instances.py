import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Compose
from scipy import ndimage

from evseg.transforms.instances import InstanceCoreTargetd, SeparateInstances, compute_core_target, find_holes
from evseg.utils.errors import UserError

TOUCHING_INSTANCES = np.zeros((40, 60), np.uint8)
TOUCHING_INSTANCES[5:35, 5:30] = 1
TOUCHING_INSTANCES[5:35, 30:55] = 2


def test_core_target_marks_cores_and_the_boundary_between_them():
    expected_row = np.repeat([0, 1, 2, 1, 0], [8, 19, 6, 19, 8])
    np.testing.assert_array_equal(compute_core_target(TOUCHING_INSTANCES, 3)[20], expected_row)


def test_touching_instances_are_separated():
    core_probability = (compute_core_target(TOUCHING_INSTANCES, 3) == 1).astype(float)
    instances = SeparateInstances()(TOUCHING_INSTANCES > 0, core_probability, 1.0)
    assert (instances == TOUCHING_INSTANCES).mean() > 0.99


def test_min_core_area_is_measured_in_network_pixels_and_holes_are_filled():
    foreground = np.pad(np.ones((5, 5), bool), 1)
    foreground[3, 3] = False
    core_probability = foreground.astype(float)
    assert not SeparateInstances(min_core_area=32)(foreground, core_probability, 1.0).any()
    assert SeparateInstances(min_core_area=32)(foreground, core_probability, 2.0).sum() == 25
    assert SeparateInstances(fill_holes=False)(foreground, core_probability, 2.0).sum() == 24


@pytest.mark.parametrize("convert", [np.array, torch.tensor, lambda array: MetaTensor(array.astype(np.float32))])
def test_dictionary_transform_adds_the_target_under_its_own_key(convert):
    label = convert(TOUCHING_INSTANCES[None])
    output = Compose([InstanceCoreTargetd("label", margin=3)])({"label": label})
    assert type(output["cores"]) is type(label)
    np.testing.assert_array_equal(output["cores"], compute_core_target(TOUCHING_INSTANCES, 3)[None])
    np.testing.assert_array_equal(output["label"], TOUCHING_INSTANCES[None])


def test_dictionary_transform_copies_metadata():
    label = MetaTensor(TOUCHING_INSTANCES[None], affine=2 * torch.eye(4), meta={"filename_or_obj": "a.png"})
    cores = InstanceCoreTargetd("label", output_keys="target")({"label": label})["target"]
    assert cores.meta["filename_or_obj"] == "a.png"
    assert torch.equal(cores.affine, label.affine)
    assert cores.meta is not label.meta
    assert cores.applied_operations is not label.applied_operations


def test_connected_components_of_a_binary_volume_are_instances():
    instances = np.repeat(TOUCHING_INSTANCES[..., None], 3, 2)
    instances[:, 30] = 0
    label = np.where(instances > 0, 255, 0)
    label[0] = -1
    cores = InstanceCoreTargetd("label", margin=2)({"label": label[None]})["cores"]
    np.testing.assert_array_equal(cores[0], compute_core_target(instances, 2))
    assert (cores == 2).any()


@pytest.mark.parametrize(
    ("label", "options", "message"),
    [
        (np.zeros((3, 4, 4)), {}, "one channel"),
        (np.full((1, 4, 4), 0.5), {}, "non-integer"),
        (np.zeros((1, 4, 4)), {"margin": 0}, "margin"),
        (np.zeros((1, 4, 4)), {"output_keys": ["a", "b"]}, "output_keys"),
    ],
)
def test_dictionary_transform_rejects_invalid_input(label, options, message):
    with pytest.raises(UserError, match=message):
        InstanceCoreTargetd("label", **options)({"label": label})


def test_instances_follow_class_boundaries_and_do_not_absorb_another_class():
    classes = np.pad(np.ones((30, 30), np.uint8), 2)
    classes[8:18, 8:18] = 2
    classes[24:26, 24:26] = 2  # too small for a core
    core_probability = np.where(classes > 0, 0.9, 0.0)
    instances = SeparateInstances(min_core_area=8)(classes, core_probability)
    expected = classes.copy()
    expected[24:26, 24:26] = 0
    np.testing.assert_array_equal(instances, expected)


@pytest.mark.parametrize("shape", [(40, 40), (9, 9, 9), (1, 12)])
def test_find_holes_matches_scipy(shape):
    mask = np.random.default_rng(0).random(shape) < 0.7
    np.testing.assert_array_equal(find_holes(mask), ndimage.binary_fill_holes(mask) & ~mask)


def test_large_component_without_a_core_is_an_instance():
    expected = np.zeros((8, 24), np.int32)
    expected[1:7, 1:7] = 2
    expected[1:7, 9:15] = 1
    foreground = expected > 0
    foreground[1:3, 20:22] = True
    separate = SeparateInstances(min_core_area=4, min_object_area=18)
    np.testing.assert_array_equal(separate(foreground, (expected == 1).astype(float)), expected)
