"""The connected review and novel regions that the report steps through."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

MAX_REGION_COUNT = 50

MAX_LABELED_PIXELS = 2**25
"""Larger masks are subsampled, which bounds the memory of their int32 labels."""


def _find_inner_point(mask: NDArray[np.bool_]) -> list[int]:
    """Return the index of the pixel that is nearest to the centroid of the mask's largest slice."""
    if len(mask) == 1:  # the point only selects slices
        return [size // 2 for size in mask.shape]
    slice_index = int(np.count_nonzero(mask, (1, 2)).argmax())
    points = np.argwhere(mask[slice_index])
    return [slice_index, *points[np.square(points - points.mean(0)).sum(1).argmin()].tolist()]


def find_regions(review: NDArray[np.bool_], novel: NDArray[np.bool_], downsample: int = 1) -> dict[str, Any]:
    """Find the connected components of ``novel`` and of the rest of ``review``. Both are ``(slice, row, column)``.

    Returns:
        ``region_count``, and the largest :data:`MAX_REGION_COUNT` ``regions`` in descending order of size. Each has a
        ``kind``, a bounding box from ``start`` to ``stop``, and a ``point`` whose slices intersect it. Rows and columns
        are multiplied by ``downsample``.
    """
    stride = math.ceil(math.sqrt(review.size / MAX_LABELED_PIXELS))
    review, novel = review[:, ::stride, ::stride], novel[:, ::stride, ::stride]
    scale = np.array([1, stride * downsample, stride * downsample])
    sized_regions = []
    region_count = 0
    for kind, mask in (("novel", novel), ("review", review & ~novel)):
        if not mask.any():
            continue
        # Labelling is faster without the axis of a single slice.
        squeezed = mask[0] if len(mask) == 1 else mask
        labels, label_count = ndimage.label(squeezed, np.ones((3,) * squeezed.ndim))
        labels = labels.reshape(mask.shape)
        region_count += label_count
        sizes = np.bincount(labels[mask])[1:]
        boxes = ndimage.find_objects(labels)
        for index in np.argsort(-sizes, kind="stable")[:MAX_REGION_COUNT]:
            start, stop = np.array([(axis.start, axis.stop) for axis in boxes[index]]).T
            point = start + _find_inner_point(labels[boxes[index]] == index + 1)
            coordinates = {"start": start, "stop": stop, "point": point}
            region = {"kind": kind, **{name: (scale * value).tolist() for name, value in coordinates.items()}}
            sized_regions.append((sizes[index], region))
    sized_regions.sort(key=lambda item: -item[0])
    return {"region_count": region_count, "regions": [region for _, region in sized_regions[:MAX_REGION_COUNT]]}
