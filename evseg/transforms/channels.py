"""The color content and the value range of 2D images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evseg.io.scan import UNIT_RANGE_LIMIT, get_white_level

MIN_COLOR_IMAGE_FRACTION = 0.1
"""An image with a smaller fraction of colored pixels is grayscale with markers."""

_MAX_COLOR_SAMPLE_PIXELS = 2**18
_GRAY_TOLERANCE = 0.015
"""The channel difference that rounding causes in a gray pixel, as a fraction of the image's maximum."""
_MIN_FLOAT_WHITE_LEVEL = 64
_WHITE_LEVEL_QUANTILE = 0.99


def compute_color_fraction(pixels: NDArray[Any]) -> float:
    """Return the fraction of a ``(3, height, width)`` image's pixels whose channels differ."""
    step = 1 + int((pixels[0].size / _MAX_COLOR_SAMPLE_PIXELS) ** 0.5)
    sample = pixels[:, ::step, ::step].astype(np.float32)
    return float(np.mean(np.ptp(sample, axis=0) > _GRAY_TOLERANCE * np.abs(sample).max()))


class PixelRange(NamedTuple):
    dtype: np.dtype[Any]
    maximum: float

    @classmethod
    def from_pixels(cls, pixels: NDArray[Any]) -> PixelRange:
        return cls(pixels.dtype, float(pixels.max()))

    def get_white_level(self, dataset_level: float | None) -> float:
        """Return the value of full intensity: ``dataset_level``, unless the image has a nominal range of its own."""
        own_level = get_white_level(np.array([self.maximum], self.dtype))
        is_unit_range = own_level == 1 and (dataset_level or 0) >= 255
        return own_level if dataset_level is None or self.dtype == np.uint8 or is_unit_range else dataset_level


def infer_white_level(ranges: Sequence[PixelRange]) -> float | None:
    """Return one white level for the images that are not 8-bit, or None if there are none.

    The brightest image is disregarded, so that one hot pixel does not darken the dataset.
    """
    ranges = [item for item in ranges if item.dtype != np.uint8]
    if not ranges:
        return None
    maximum = float(np.quantile([item.maximum for item in ranges], _WHITE_LEVEL_QUANTILE, method="lower"))
    is_float = all(item.dtype.kind in "fb" for item in ranges)
    if is_float and UNIT_RANGE_LIMIT < maximum < _MIN_FLOAT_WHITE_LEVEL:
        return maximum
    return get_white_level(np.array([maximum], np.float64 if is_float else np.int64))
