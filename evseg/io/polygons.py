"""Rasterizes polygons by the even-odd rule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def rasterize_rings(
    rings: Sequence[NDArray[Any]], shape: Sequence[int]
) -> tuple[tuple[slice, slice], NDArray[np.bool_]]:
    """Return the rings' bounding box within ``shape``, and which of its pixel centers an odd number of rings enclose.

    A ring is ``(point, 2)`` rows and columns, with pixel centers at integers. A center on an edge belongs to the side
    with the higher index, so adjacent polygons neither overlap nor leave a gap. The time is linear in the box's area.
    """
    starts = np.concatenate(rings)
    ends = np.concatenate([np.roll(ring, -1, 0) for ring in rings])
    if not np.isfinite(starts).all():
        raise ValueError("a coordinate is NaN or infinite")
    (top, left), (bottom, right) = np.ceil([starts.min(0), starts.max(0)]).clip(0, shape).astype(int)
    first_rows, stop_rows = np.ceil(np.sort([starts[:, 0], ends[:, 0]], 0)).clip(top, bottom).astype(int)
    row_counts = stop_rows - first_rows
    edges = np.repeat(np.arange(len(starts)), row_counts)
    rows = np.arange(len(edges)) + (first_rows - row_counts.cumsum() + row_counts)[edges]
    steps = (ends - starts)[edges]
    crossings = starts[edges, 1] + (rows - starts[edges, 0]) / steps[:, 0] * steps[:, 1]
    toggles = np.zeros((bottom - top, right - left + 1), bool)
    np.logical_xor.at(toggles, (rows - top, np.ceil(crossings).clip(left, right).astype(int) - left), True)
    return np.s_[top:bottom, left:right], np.logical_xor.accumulate(toggles, 1)[:, :-1]
