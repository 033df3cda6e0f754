"""Mask values are integers. A color is packed into one, outside the range of gray levels and label numbers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

SATURATED_VALUES = (255, 65535)
MIN_FOREGROUND_BRIGHTNESS = 128
"""The lowest maximum of an 8-bit binary mask with intermediate values."""

_COLOR_OFFSET = 1 << 24
_MAX_FORMATTED_VALUES = 10


def pack_rgb(rgb: NDArray[Any]) -> NDArray[np.int32]:
    """Reduce ``(3, ...)`` colors to one integer each: the gray level if the channels are equal, else a packed color."""
    red, green, blue = rgb.astype(np.int32)
    is_gray = (red == green) & (green == blue)
    return np.where(is_gray, red, _COLOR_OFFSET + (red << 16) + (green << 8) + blue)


def is_packed_color(values: Any) -> Any:
    return values >> 24 == 1


def unpack_rgb(values: NDArray[Any]) -> NDArray[Any]:
    """Invert :func:`pack_rgb`."""
    is_color = is_packed_color(values)
    return np.stack([np.where(is_color, (values >> shift) & 255, values) for shift in (16, 8, 0)])


def compute_brightness(values: NDArray[Any]) -> NDArray[Any]:
    """Replace each packed color with the maximum of its channels."""
    return values if values.max() < _COLOR_OFFSET else unpack_rgb(values).max(0)


def format_mask_value(value: int) -> str:
    return f"#{value - _COLOR_OFFSET:06x}" if is_packed_color(value) else str(value)


def format_mask_values(values: Iterable[int]) -> str:
    """Format mask values as a sorted, abbreviated set, with packed colors as ``#rrggbb``."""
    items = [format_mask_value(value) for value in sorted(values)]
    if len(items) > _MAX_FORMATTED_VALUES:
        items = [*items[:7], "...", *items[-2:]]
    return "{" + ", ".join(items) + "}"
