import numpy as np
import pytest

from evseg.data.objects import decide_instance_settings, measure_objects
from evseg.transforms.instances import SeparateInstances, compute_core_target, label_components


def tile_boxes(box_shape, counts):
    """Return the ids of a grid of touching boxes, with a border of background."""
    ids = np.arange(1, np.prod(counts) + 1).reshape(counts)
    return np.pad(np.kron(ids, np.ones(box_shape, int)), 2)


def plan_settings(classes, instances, zoom=1.0, **overrides):
    objects = measure_objects(classes, instances, np.full(classes.ndim, zoom))
    return {key: value for fields, _ in decide_instance_settings(objects, overrides) for key, value in fields.items()}


@pytest.mark.parametrize(
    ("box_shape", "expected_margin"),
    [((5, 5), [1, 1]), ((16, 16), [2, 2]), ((80, 80), [3, 3]), ((3, 30), [0, 3]), ((8, 8, 3), [1, 1, 0])],
)
def test_planned_settings_separate_touching_objects_of_any_size(box_shape, expected_margin):
    instances = tile_boxes(box_shape, (2,) * len(box_shape))
    settings = plan_settings(instances.clip(0, 1), instances)
    assert settings["core_margin"] == expected_margin
    cores = (compute_core_target(instances, expected_margin) == 1).astype(float)
    separated = SeparateInstances(min_core_area=settings["min_core_area"])(instances > 0, cores)
    assert separated.max() == instances.max()
    assert [len(np.unique(separated[(instances == id_) & (cores > 0)])) for id_ in (1, 2)] == [1, 1]


def test_settings_are_in_network_pixels():
    instances = tile_boxes((32, 32), (2, 2))
    settings = plan_settings(instances.clip(0, 1), instances, zoom=0.5)
    assert settings == {
        "core_margin": [2, 2],
        "min_core_area": 12**2 // 2,
        "min_object_area": 16**2 // 2,
        "fill_holes": True,
    }
    assert plan_settings(instances.clip(0, 1), instances, zoom=0.5, core_margin=[4, 4])["min_core_area"] == 8**2 // 2


def test_rare_class_with_small_objects_keeps_its_cores():
    classes = np.kron(np.pad(np.ones((1, 1), int), (0, 1)), np.ones((30, 30), int))
    classes = np.tile(classes, (4, 4))
    classes[40:46, 40:46] = 2
    settings = plan_settings(classes, label_components(classes))
    assert (settings["core_margin"], settings["min_core_area"]) == ([1, 1], 8)


def test_isolated_pixels_do_not_set_the_sizes():
    classes = np.zeros((60, 60), int)
    classes[:16, :16] = 1
    classes[30::4, 30::4] = 1
    assert plan_settings(classes, label_components(classes))["core_margin"] == [2, 2]


def test_holes_are_kept_if_the_masks_have_them():
    classes = np.pad(np.pad(np.zeros((8, 8), int), 8, constant_values=1), 2)
    assert plan_settings(classes, label_components(classes))["fill_holes"] is False
