"""Objects, review regions and novel regions as GeoJSON for QuPath, in pixels from the image's top left corner."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from contourpy import FillType, LineType, SerialContourGenerator, ZInterp
from numpy.typing import NDArray
from scipy import ndimage
from skimage import measure

from evseg.export.layers import NOVEL_COLOR, REVIEW_COLOR, get_outline_colors
from evseg.export.result import CaseResult
from evseg.io.geojson import NOVEL_CLASS, REVIEW_CLASS
from evseg.plan import Plan
from evseg.transforms.postprocessing import Maps
from evseg.utils.files import open_atomic

_UNCERTAINTY_DECIMALS = 5
_MAX_CACHED_MASK_PIXELS = 32
_CONTOUR_OPTIONS: dict[str, Any] = {
    "corner_mask": True,
    "line_type": LineType.Separate,
    "fill_type": FillType.OuterOffset,
    "quad_as_tri": False,
    "z_interp": ZInterp.Linear,
}


class Annotation(NamedTuple):
    """A shapely geometry and its mean uncertainty. ``class_index`` is None for a review or novel region."""

    geometry: Any
    class_index: int | None
    uncertainty: float
    is_novel: bool = False


def _trace_rings(mask: NDArray[np.bool_]) -> list[tuple[NDArray[Any], list[int]]]:
    """Return each polygon's points, and the number of points of each of its rings."""
    padded = np.zeros(np.add(mask.shape, 2))
    padded[1:-1, 1:-1] = mask
    y, x = np.indices(padded.shape, float)
    # contour_generator's argument checks take ten times as long as tracing a small object.
    generator = SerialContourGenerator(x, y, padded, None, **_CONTOUR_OPTIONS)  # type: ignore[arg-type]
    polygons = zip(*generator.filled(0.5, 2), strict=True)
    return [(points - 0.5, np.diff(offsets).tolist()) for points, offsets in polygons]


@lru_cache(maxsize=2**14)
def _trace_small_mask(shape: tuple[int, ...], pixels: bytes) -> list[tuple[NDArray[Any], list[int]]]:
    """A noisy prediction has thousands of tiny objects, but few distinct shapes."""
    return _trace_rings(np.frombuffer(pixels, bool).reshape(shape))


def _trace_masks(masks: Iterable[tuple[NDArray[np.bool_], int, int]]) -> Any:
    """Return an array with the geometry of each ``(mask, top, left)``. There must be at least one."""
    points = [np.empty((0, 2))]
    ring_sizes, polygon_sizes, geometry_sizes = [0], [0], [0]
    for mask, top, left in masks:
        is_small = mask.size <= _MAX_CACHED_MASK_PIXELS
        polygons = _trace_small_mask(mask.shape, mask.tobytes()) if is_small else _trace_rings(mask)
        geometry_sizes.append(len(polygons))
        for polygon_points, sizes in polygons:
            points.append(np.add(polygon_points, (left, top)))
            ring_sizes += sizes
            polygon_sizes.append(len(sizes))
    offsets = [np.cumsum(sizes) for sizes in (ring_sizes, polygon_sizes, geometry_sizes)]
    geometries = shapely.from_ragged_array(shapely.GeometryType.MULTIPOLYGON, np.concatenate(points), offsets)
    return shapely.simplify(geometries, 0, preserve_topology=False)


def trace_polygons(mask: NDArray[np.bool_], top: int = 0, left: int = 0) -> Any:
    """Return polygons, with holes, that contain exactly the mask's pixel centers, offset by ``top`` and ``left``."""
    return _trace_masks([(mask, top, left)])[0]


def _extract_objects(maps: Maps, plan: Plan) -> Iterator[Annotation]:
    """An object's class is that of its lowest mask value, other than the background's."""
    background, first_foreground = plan.class_values[:2]
    object_ids = maps.instances
    if object_ids is None:
        object_ids = measure.label(maps.seg, background=background, connectivity=1)
    boxes = {object_id: box for object_id, box in enumerate(ndimage.find_objects(object_ids), 1) if box}
    if not boxes:
        return
    is_object = object_ids > 0
    ids, values = object_ids[is_object], maps.seg[is_object].astype(np.int64)
    uncertainties = np.bincount(ids, maps.uncertainty[is_object]) / np.bincount(ids).clip(1)
    missing_value = max(plan.class_values) + 1
    object_values = np.full(len(uncertainties), missing_value)
    np.minimum.at(object_values, ids, np.where(values == background, missing_value, values))
    object_values[object_values == missing_value] = first_foreground
    class_indices = {value: index for index, value in enumerate(plan.class_values)}
    masks = ((object_ids[box] == object_id, box[0].start, box[1].start) for object_id, box in boxes.items())
    for object_id, geometry in zip(boxes, _trace_masks(masks), strict=True):
        yield Annotation(geometry, class_indices[int(object_values[object_id])], float(uncertainties[object_id]))


def extract_annotations(maps: Maps, plan: Plan) -> Iterator[Annotation]:
    """Yield each object, then the review region and the novel region.

    Without instances, an object is a connected component of a class.
    """
    yield from _extract_objects(maps, plan)
    for region, is_novel in ((maps.review, False), (maps.novel, True)):
        rows = np.flatnonzero(region.any(1))
        if len(rows):
            columns = np.flatnonzero(region.any(0))
            geometry = trace_polygons(region[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], rows[0], columns[0])
            yield Annotation(geometry, None, float(maps.uncertainty[region].mean()), is_novel)


def write_annotations(path: Path, annotations: Iterable[Annotation], plan: Plan, has_instances: bool = False) -> None:
    """Stream the annotations to a feature collection, so that those of a slide need not fit in memory.

    If ``has_instances``, the objects are numbered from 1 in the measurement ``instance``.
    """
    colors = get_outline_colors(plan)
    instance_ids = count(1)
    with open_atomic(path, "w", durable=False, encoding="utf-8") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        for index, (geometry, class_index, uncertainty, is_novel) in enumerate(annotations):
            if class_index is None:
                name, color = (NOVEL_CLASS, NOVEL_COLOR) if is_novel else (REVIEW_CLASS, REVIEW_COLOR)
            else:
                name, color = plan.class_names[class_index], colors[class_index - 1]
            measurements = {"uncertainty": round(uncertainty, _UNCERTAINTY_DECIMALS)}
            if has_instances and class_index is not None:
                measurements["instance"] = next(instance_ids)
            properties = {
                "objectType": "annotation",
                "classification": {"name": name, "color": color},
                "measurements": measurements,
            }
            file.write(",\n" if index else "\n")
            file.write(f'{{"type": "Feature", "properties": {json.dumps(properties)}, ')
            file.write(f'"geometry": {shapely.to_geojson(geometry)}}}')
        file.write("\n]}\n")


def write_geojson(result: CaseResult, case_directory: Path) -> None:
    """Write ``<case>.geojson`` for a 2D image. Volumes are skipped."""
    if result.scan.affine is None:
        annotations = extract_annotations(result.maps, result.plan)
        path = case_directory / f"{result.name}.geojson"
        write_annotations(path, annotations, result.plan, result.maps.instances is not None)
