"""Merging of the polygons that the block boundaries of a slide have split."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import shapely
from scipy.cluster.hierarchy import DisjointSet

from evseg.export.geojson import Annotation
from evseg.io.slides import Box

_MIN_SHARED_EDGE_FRACTION = 0.5


class _Fragment(NamedTuple):
    """An object clipped to ``block``. ``edge`` is its intersection with the block's boundary."""

    annotation: Annotation
    edge: shapely.Geometry
    block: shapely.Polygon


def _clip_to_block(geometry: shapely.Geometry, block: shapely.Polygon) -> shapely.Geometry:
    """Return the intersection's polygons, without its lines and points."""
    intersection = shapely.make_valid(geometry) & block
    polygons = [part for part in shapely.get_parts(shapely.get_parts(intersection)) if part.area > 0]
    return polygons[0] if len(polygons) == 1 else shapely.MultiPolygon(polygons)


def _is_same_object(first: _Fragment, second: _Fragment) -> bool:
    """Fragments must share most of the shorter edge, so that objects that only touch remain separate."""
    if first.annotation.class_index != second.annotation.class_index or first.block is second.block:
        return False
    boundary = first.block & second.block
    shorter_length = min((first.edge & boundary).length, (second.edge & boundary).length)
    return (first.edge & second.edge).length > _MIN_SHARED_EDGE_FRACTION * shorter_length


def _merge_fragments(fragments: Sequence[_Fragment]) -> Iterator[Annotation]:
    objects = DisjointSet(range(len(fragments)))
    edges = np.array([fragment.edge for fragment in fragments], object)
    for first, second in shapely.STRtree(edges).query(edges, "intersects").T.tolist():
        if first < second and _is_same_object(fragments[first], fragments[second]):
            objects.merge(first, second)
    for indices in objects.subsets():
        members = [fragments[index].annotation for index in indices]
        geometries, class_indices, uncertainties, _ = zip(*members, strict=True)
        uncertainty = float(np.average(uncertainties, weights=shapely.area(geometries)))
        yield Annotation(shapely.union_all(geometries), class_indices[0], uncertainty)


def stitch_annotations(blocks: Iterable[tuple[Box, Iterable[Annotation]]]) -> Iterator[Annotation]:
    """Clip each block's annotations to its box. Objects that cross a boundary are merged, and are yielded last."""
    fragments = []
    for box, block_annotations in blocks:
        block = shapely.box(*box)
        for annotation in block_annotations:
            if block.contains_properly(annotation.geometry):
                yield annotation
                continue
            clipped = annotation._replace(geometry=_clip_to_block(annotation.geometry, block))
            if clipped.geometry.is_empty:
                continue
            if clipped.class_index is None:
                yield clipped
            else:
                fragments.append(_Fragment(clipped, clipped.geometry & block.boundary, block))
    yield from _merge_fragments(fragments)
