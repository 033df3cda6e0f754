"""Reads the objects that QuPath exports as GeoJSON, in pixels from the image's top left corner, as a mask."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry import shape as create_geometry

from evseg.io.annotations import UNCLASSIFIED, SegmentCanvas
from evseg.io.polygons import rasterize_rings
from evseg.io.scan import Scan, wrap_read_errors
from evseg.utils.errors import UserError
from evseg.utils.labels import IGNORE_INDEX

REVIEW_CLASS = "review"
NOVEL_CLASS = "novel"
REGION_CLASS = "Region*"
"""QuPath's class for a region of interest. Its other classes that end in an asterisk mark what is to be ignored."""

PixelBox = tuple[int, int, int, int]
"""Left, top, right and bottom."""

_CONTAINER_TYPES = ("root", "tmacore", "tma_core", "tile")


class _Object(NamedTuple):
    """One polygon of a feature, or its point or line."""

    name: str
    geometry: Any


def _get_class_name(classification: Any) -> str:
    """QuPath writes a derived class as ``names``, and before version 0.4 with a ``parentClass``."""
    if not isinstance(classification, dict):
        return str(classification or "").strip()
    names = classification.get("names") or [
        _get_class_name(classification.get("parentClass")),
        classification.get("name"),
    ]
    return ": ".join(str(name).strip() for name in names if name)


def _list_objects(node: Any) -> Iterator[_Object]:
    """``node`` is a feature collection, a list, a feature or a geometry."""
    if isinstance(node, dict) and "type" not in node:
        raise ValueError("it is JSON, but an object has no GeoJSON member 'type'")
    if isinstance(node, list) or node["type"] == "FeatureCollection":
        for feature in node if isinstance(node, list) else node["features"]:
            yield from _list_objects(feature)
        return
    properties = node.get("properties") or {}
    yield from _list_objects(properties.get("childObjects") or [])
    geometry = node["geometry"] if node["type"] == "Feature" else node
    name = _get_class_name(properties.get("classification"))
    object_type = str(properties.get("objectType") or properties.get("object_type")).lower()
    if not geometry or name in (REVIEW_CLASS, NOVEL_CLASS) or (not name and object_type in _CONTAINER_TYPES):
        return
    if any(geometry.get("plane", {}).get(axis) for axis in "zt"):
        raise ValueError("an object lies in another z or t plane than the first, but GeoJSON labels a 2D image")
    for part in shapely.get_parts(shapely.get_parts(create_geometry(geometry))):
        is_polygon = isinstance(part, shapely.Polygon)
        if not part.is_empty and (is_polygon or name):  # an unclassified point or line is a marker or a ruler
            yield _Object(name or _get_class_name(properties.get("name")), part)


@lru_cache(2)
def _parse_objects(path: Path, version: object) -> list[_Object]:
    """Each region of a slide reads the same file. ``version`` keeps the cache from serving a replaced one."""
    return list(_list_objects(json.loads(path.read_bytes())))


def _read_objects(path: Path) -> list[_Object]:
    status = path.stat()
    return _parse_objects(path, (status.st_ctime_ns, status.st_mtime_ns, status.st_size))


def list_region_boxes(path: Path, size: Sequence[int]) -> list[PixelBox]:
    """Return the bounding box of each ``Region*`` object within an image of ``size`` (x, y)."""
    with wrap_read_errors(path):
        bounds = [item.geometry.bounds for item in _read_objects(path) if item.name == REGION_CLASS]
        boxes = np.reshape(bounds, (-1, 4)).round().clip(0, np.tile(size, 2)).astype(int).tolist()
    return sorted({(left, top, right, bottom) for left, top, right, bottom in boxes if left < right and top < bottom})


def _check_objects(path: Path, objects: Sequence[_Object], box: PixelBox, is_whole_image: bool) -> None:
    geometries = np.array([item.geometry for item in objects], object)
    tree = shapely.STRtree(shapely.point_on_surface(geometries))
    for name, geometry in objects:
        left, top, right, bottom = geometry.bounds
        description = f"{path}: the {repr(name) if name else 'unclassified'} object at x={left:g}, y={top:g}"
        if not isinstance(geometry, shapely.Polygon):
            raise UserError(f"{description} is a {geometry.geom_type}, which has no area. Outline it, or delete it.")
        if is_whole_image and not (0 <= (left + right) / 2 <= box[2] and 0 <= (top + bottom) / 2 <= box[3]):
            raise UserError(
                f"{description} lies outside the image of {box[2]} x {box[3]} pixels. Export that image's objects."
            )
        if name == UNCLASSIFIED and (shapely.area(geometries[tree.query(geometry, "contains")]) < geometry.area).any():
            raise UserError(f"{description} encloses other objects. Give it a class, or {REGION_CLASS}, or delete it.")


def _rasterize_polygon(polygon: Any, box: PixelBox) -> tuple[tuple[slice, slice], NDArray[np.bool_]]:
    left, top, right, bottom = box
    rings = [shapely.get_coordinates(ring)[:, ::-1] - (top + 0.5, left + 0.5) for ring in shapely.get_rings(polygon)]
    return rasterize_rings(rings, (bottom - top, right - left))


def read_geojson_mask(
    path: Path, shape: Sequence[int], selection: Sequence[str] = (), box: PixelBox | None = None
) -> Scan:
    """Rasterize a file's objects. Each polygon is an instance, and a smaller one lies on top of a larger one.

    Pixels outside the ``Region*`` objects, if there are any, and inside ``Ignore*`` objects become ``IGNORE_INDEX``.

    Args:
        path: the file.
        shape: the image's rows and columns.
        selection: the classes to read, of which a later one lies on top of an earlier one. Empty for all.
        box: the position of the image, if it is a region of a slide.
    """
    window = box or (0, 0, shape[1], shape[0])
    with wrap_read_errors(path):
        objects = _read_objects(path)
        names = sorted({item.name for item in objects if not item.name.endswith("*")}, key=str.casefold)
        canvas = SegmentCanvas(path, shape, names, selection)
        if box is not None:
            is_visible = shapely.intersects(shapely.envelope([item.geometry for item in objects]), shapely.box(*box))
            objects = [item for item, is_kept in zip(objects, is_visible, strict=True) if is_kept]
        markers = [item for item in objects if item.name.endswith("*")]
        labels = [item for item in objects if item.name in canvas.values]
        _check_objects(path, markers + labels, window, is_whole_image=box is None)

        labels.sort(key=lambda item: (canvas.values[item.name] if selection else 0, -item.geometry.area))
        instances = np.zeros(shape, np.int32)
        for instance_id, (name, polygon) in enumerate(labels, 1):
            slices, is_inside = _rasterize_polygon(polygon, window)
            canvas.pixels[slices][is_inside] = canvas.values[name]
            instances[slices][is_inside] = instance_id
        is_labeled = np.full(shape, all(item.name != REGION_CLASS for item in markers))
        for name, polygon in sorted(markers, key=lambda item: item.name != REGION_CLASS):
            slices, is_inside = _rasterize_polygon(polygon, window)
            is_labeled[slices][is_inside] = name == REGION_CLASS
    pixels = np.where(is_labeled, canvas.pixels, IGNORE_INDEX)
    return Scan(pixels[None], segment_names=canvas.names, is_annotation=True, instances=instances)
