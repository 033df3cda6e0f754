"""``_objects.csv``: the class, size, position and uncertainty of each instance."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from evseg.export.result import CaseResult
from evseg.io.masks import to_class_indices
from evseg.plan import Plan
from evseg.transforms.instances import get_instance_classes
from evseg.transforms.postprocessing import Maps
from evseg.utils.files import write_csv


class PredictedObject(NamedTuple):
    """
    Attributes:
        class_index: the object's class.
        pixel_count: its area or volume in the input's pixels.
        centroid: ``(x, y)`` in the coordinates of the GeoJSON, or the voxel index ``(i, j, k)``.
        uncertainty: the mean of the uncertainty map over the object.
    """

    class_index: int
    pixel_count: float
    centroid: Sequence[float]
    uncertainty: float


def measure_instances(maps: Maps, plan: Plan) -> list[PredictedObject]:
    """Return the objects in the order of their ids, which must be consecutive."""
    assert maps.instances is not None
    coordinates = np.nonzero(maps.instances)
    ids = maps.instances[coordinates]
    pixel_counts = np.bincount(ids)[1:]
    uncertainties = np.bincount(ids, maps.uncertainty[coordinates])[1:] / pixel_counts
    centroids = [np.bincount(ids, values)[1:] / pixel_counts for values in coordinates]
    if len(centroids) == 2:
        centroids = [values + 0.5 for values in centroids[::-1]]
    classes = get_instance_classes(ids, to_class_indices(maps.seg[coordinates], plan.class_values))
    columns = (classes, pixel_counts, np.transpose(centroids), uncertainties)
    return [PredictedObject(*values) for values in zip(*(column.tolist() for column in columns), strict=True)]


def count_objects(objects: Sequence[PredictedObject], plan: Plan) -> dict[str, int]:
    """Return the worklist's ``count`` and, if there are several foreground classes, each ``count_<class>``."""
    counts = Counter(f"count_{plan.class_names[item.class_index]}" for item in objects)
    columns = [f"count_{name}" for name in plan.class_names[1:]] if len(plan.class_names) > 2 else []
    return {"count": len(objects)} | {column: counts[column] for column in columns}


def write_object_table(result: CaseResult, case_directory: Path) -> None:
    """Write ``<case>_objects.csv``, if the model separates instances."""
    if result.objects is None:
        return
    axis_names = ("x", "y") if result.scan.affine is None else ("i", "j", "k")
    pixel_size = math.prod(result.spacing or ())
    size_unit = f"mm{len(result.spacing)}" if result.spacing else "pixels"
    columns = ("instance", "class", "uncertainty", "size", "size_unit", *axis_names)
    rows: list[dict[str, Any]] = []
    for instance_id, (class_index, pixel_count, centroid, uncertainty) in enumerate(result.objects, 1):
        class_name = result.plan.class_names[class_index]
        values = (instance_id, class_name, uncertainty, pixel_count * pixel_size, size_unit, *centroid)
        rows.append(dict(zip(columns, values, strict=True)))
    write_csv(case_directory / f"{result.name}_objects.csv", rows, columns)
