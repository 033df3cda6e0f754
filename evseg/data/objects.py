"""Plans the instance separation from the sizes and shapes of the objects in the training masks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from evseg.data.cases import read_case_mask
from evseg.data.statistics import CaseStatistics
from evseg.io.geometry import to_canonical
from evseg.io.masks import decode_label
from evseg.plan import Decision, Plan, merge_decisions
from evseg.transforms.instances import find_holes, get_instance_classes, label_components
from evseg.transforms.preprocessing import Preprocess
from evseg.utils.parallel import map_or_raise

_SMALL_OBJECT_PERCENTILE = 10
_MIN_OBJECT_SIZE = 4
"""Smaller components, in network pixels, are treated as noise in the masks."""
_MARGIN_FRACTION = 1 / 8
_MARGIN_RANGE = (1.0, 3.0)
_MIN_ERODED_WIDTH = 4
_MIN_CORE_FRACTION = 0.5
_MIN_OBJECT_FRACTION = 0.5
_MAX_HOLE_FRACTION = 0.05


class ObjectStatistics(NamedTuple):
    """One entry for each object. Lengths and sizes are in network pixels.

    Attributes:
        classes: the class index.
        sizes: the area or volume.
        widths: ``(object, axis)``, the mean length of the object's runs along each axis.
        has_hole: whether the object encloses background.
    """

    classes: NDArray[Any]
    sizes: NDArray[Any]
    widths: NDArray[Any]
    has_hole: NDArray[Any]


def measure_objects(classes: NDArray[Any], instances: NDArray[Any], zoom: NDArray[Any]) -> ObjectStatistics:
    """``instances`` has consecutive ids, and ``zoom`` is the network pixels per mask pixel along each axis."""
    boxes = ndimage.find_objects(instances)
    sizes = np.zeros(len(boxes))
    run_counts = np.zeros((len(boxes), instances.ndim))
    has_hole = np.zeros(len(boxes), bool)
    for index, box in enumerate(boxes):
        mask = instances[box] == index + 1
        sizes[index] = np.count_nonzero(mask)
        for axis in range(mask.ndim):
            run_counts[index, axis] = np.count_nonzero(np.diff(mask, axis=axis, prepend=False) & mask)
        has_hole[index] = (find_holes(mask) & (classes[box] == 0)).any()
    widths = sizes[:, None] / run_counts * zoom
    return ObjectStatistics(get_instance_classes(instances, classes), sizes * zoom.prod(), widths, has_hole)


def _measure_case(statistics: CaseStatistics, plan: Plan, pixel_size: float | None) -> ObjectStatistics:
    mask = read_case_mask(statistics.case)
    values = to_canonical(mask.pixels, mask)
    classes, instances = decode_label(mask, plan.masks, plan.class_names, statistics.mask.path, mask)
    spacing = None if statistics.spacing is None else tuple(statistics.spacing)
    canonical = replace(mask, pixels=values, affine=None if mask.affine is None else np.eye(4), spacing=spacing)
    zoom = Preprocess(plan=plan, pixel_size=pixel_size).get_zoom(canonical)
    return measure_objects(classes, label_components(classes) if instances is None else instances, zoom)


def decide_instance_settings(objects: ObjectStatistics, overrides: Mapping[str, Any]) -> list[Decision]:
    """Choose the margin and the minimum core so that the small objects of every class keep a core."""
    if (is_retained := objects.sizes >= _MIN_OBJECT_SIZE).any():
        objects = ObjectStatistics(*(values[is_retained] for values in objects))

    def get_small_value(values: NDArray[Any]) -> Any:
        class_values = [values[objects.classes == index] for index in np.unique(objects.classes)]
        return np.min([np.percentile(items, _SMALL_OBJECT_PERCENTILE, axis=0) for items in class_values], 0)

    widths = get_small_value(objects.widths)
    margin = np.where(widths < _MIN_ERODED_WIDTH, 0, np.clip(_MARGIN_FRACTION * widths, *_MARGIN_RANGE)).round(1)
    core_fractions = (1 - 2 * np.array(overrides.get("core_margin", margin)) / objects.widths).clip(0).prod(1)
    core_size = get_small_value(objects.sizes * core_fractions)
    size = get_small_value(objects.sizes)
    count = len(objects.sizes)
    return [
        Decision(
            {"core_margin": margin.tolist()},
            f"the small ones of {count} objects are {' x '.join(f'{width:.3g}' for width in widths)} pixels wide",
        ),
        Decision(
            {"min_core_area": max(1, round(_MIN_CORE_FRACTION * core_size))},
            f"their cores have {core_size:.0f} pixels",
        ),
        Decision(
            {"min_object_area": max(1, round(_MIN_OBJECT_FRACTION * size))},
            f"the small objects have {size:.0f} pixels",
        ),
        Decision(
            {"fill_holes": bool(objects.has_hole.mean() <= _MAX_HOLE_FRACTION)},
            f"{objects.has_hole.sum()} of {count} objects have a hole",
        ),
    ]


def plan_instances(
    plan: Plan, cases: Sequence[CaseStatistics], pixel_size: float | None, overrides: Mapping[str, Any]
) -> Plan:
    """Return ``plan`` with the settings of the cores and the watershed, if it separates instances."""
    if not plan.instances:
        return plan
    case_objects = map_or_raise(lambda case: _measure_case(case, plan, pixel_size), cases)
    objects = ObjectStatistics(*map(np.concatenate, zip(*case_objects, strict=True)))
    decisions = decide_instance_settings(objects, overrides)
    instance_overrides = {key: overrides[key] for fields, _ in decisions for key in fields if key in overrides}
    return merge_decisions([Decision(plan.model_dump(exclude_unset=True)), *decisions], instance_overrides)
