"""Tells 2D images of one field of view, such as endoscopy frames, from images of one pixel size, such as tiles.

Images without a pixel size are assumed to share one unless there is evidence against it: resizing a large image to
the size of a training tile would erase its structures, whereas the opposite mistake only changes their scale.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import linregress

_GRID_SIZE = 32
_INTERIOR_MARGIN = 6
_DARK_LEVEL = 0.15
"""As a fraction of the image's intensity range."""
_MAX_DARK_INTERIOR = 0.15
_MIN_REGRESSION_CASES = 8
_MIN_SIZE_RATIO = 1.2
_MIN_SLOPE = 0.5


def has_field_stop(pixels: NDArray[Any]) -> bool:
    """Return whether a ``(channel, height, width)`` image is dark in all four corners, and lit in its interior."""
    rows, columns = (np.linspace(0, size - 1, _GRID_SIZE).astype(int) for size in pixels.shape[1:])
    brightness = pixels[:, rows[:, None], columns].max(0).astype(float)
    is_dark = brightness - brightness.min() < _DARK_LEVEL * np.ptp(brightness)
    corners = is_dark[:: _GRID_SIZE - 1, :: _GRID_SIZE - 1]
    interior = is_dark[_INTERIOR_MARGIN:-_INTERIOR_MARGIN, _INTERIOR_MARGIN:-_INTERIOR_MARGIN]
    return bool(corners.all() and interior.mean() < _MAX_DARK_INTERIOR)


def _is_proportional(sizes: NDArray[Any], widths: NDArray[Any]) -> bool:
    """On logarithmic axes the slope is 1 for one field of view, and 0 for one pixel size."""
    is_measured = widths > 0
    sizes, widths = sizes[is_measured], widths[is_measured]
    if len(sizes) < _MIN_REGRESSION_CASES or sizes.max() < _MIN_SIZE_RATIO * sizes.min():
        return False
    fit = linregress(np.log(sizes), np.log(widths))
    return bool(fit.slope - 2 * fit.stderr > _MIN_SLOPE)


def find_field_of_view_reason(
    sizes: Sequence[float], widths: Sequence[float], field_stops: Sequence[bool]
) -> str | None:
    """Return why the images show one field of view, or None if nothing indicates it.

    Args:
        sizes: each image's geometric mean of height and width.
        widths: the width of each image's widest structure; 0 if it has none.
        field_stops: :func:`has_field_stop` of each image.
    """
    if 2 * sum(field_stops) > len(field_stops):
        return f"{sum(field_stops)} of {len(field_stops)} images have a lit view with dark corners"
    if _is_proportional(np.array(sizes), np.array(widths)):
        return "the structures are wider in larger images"
    return None
