"""Distinguishes values that anti-aliasing or JPEG compression has blended from those of thin or small structures.

A class or an instance is contiguous, however thin it is. A blended value is scattered over single pixels, each between
a darker and a brighter neighbor.
"""

from __future__ import annotations

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from evseg.io.mask_values import compute_brightness, is_packed_color, unpack_rgb
from evseg.io.paths import JPEG_SUFFIXES, get_suffix

_DISPLAY_RANGES = ((32, 255), (59000, 65535))
"""The maximum of a mask that was rendered as an 8-bit or 16-bit image. Other values are label numbers."""
_MAX_SAMPLE_SIZE = 30_000
_MIN_BLENDED_VALUE_COUNT = 4
_MANY_SCATTERED_VALUES = 8
_MIN_PIXEL_FRACTION = 0.3
_MIN_INTERIOR_FRACTION = 0.05
_MIN_COATING_FRACTION = 0.9
_NOISE_BAND = 0.1
"""This and the following constants are fractions of the mask's maximum brightness."""
_MIN_FOREGROUND_LEVEL = 0.04
_PEAK_HALF_WIDTH = 0.04
_TAIL_BAND = 0.25
_TAIL_FLATNESS = 0.02
_GRAY_TONE_DISTANCE = 0.08
_COLOR_TONE_DISTANCE = 0.25
_MIN_LEVEL_PIXELS = 4


def _sample_neighborhoods(values: NDArray[Any], is_selected: NDArray[np.bool_]) -> NDArray[Any]:
    """Return ``(3 ** dims, count)`` values around some selected pixels. The middle row has the pixels themselves."""
    indices = np.flatnonzero(is_selected)
    coordinates = np.array(np.unravel_index(indices[:: 1 + len(indices) // _MAX_SAMPLE_SIZE], values.shape))
    limits = np.array(values.shape)[:, None] - 1
    offsets = np.array(list(product((-1, 0, 1), repeat=values.ndim)))
    return np.stack([values[tuple(np.clip(coordinates + offset[:, None], 0, limits))] for offset in offsets])


def are_similar_intensities(first: int, second: int, maximum: int = 255) -> bool:
    """Return whether two values differ by no more than compression noise. That is larger for colors."""
    pair = np.array([first, second])
    distance = _COLOR_TONE_DISTANCE if is_packed_color(pair).any() else _GRAY_TONE_DISTANCE
    return bool(np.ptp(unpack_rgb(pair), axis=1).max() <= distance * maximum)


def _is_histogram_peak(brightness: NDArray[Any], level: int, maximum: int) -> bool:
    distances = np.abs(brightness - level) / (_PEAK_HALF_WIDTH * maximum)
    return bool(np.count_nonzero(distances <= 1) > np.count_nonzero((distances > 1) & (distances <= 4)))


def _find_foreground_values(values: NDArray[Any], maximum: int, *, is_lossy: bool) -> list[int]:
    """Return the distinct values of the flat foreground regions, the most frequent first."""
    neighborhoods = _sample_neighborhoods(values, values > 0)
    centers = neighborhoods[len(neighborhoods) // 2]
    brightness = compute_brightness(neighborhoods)
    channels = unpack_rgb(neighborhoods) if is_packed_color(centers).any() else neighborhoods[None]
    # A blurred edge is almost flat near its ends, so less noise is tolerated there.
    is_tail = np.abs(brightness.mean(0) / maximum - 0.5) > _TAIL_BAND
    ranges = np.ptp(channels, axis=1).max(0)
    is_flat = ranges <= maximum * np.where(is_tail, _TAIL_FLATNESS, _NOISE_BAND)
    candidates, counts = np.unique(
        centers[is_flat & (brightness.min(0) > _MIN_FOREGROUND_LEVEL * maximum)], return_counts=True
    )
    pixel_counts: dict[int, int] = {}
    for index in np.argsort(-counts, kind="stable")[:256]:
        value = int(candidates[index])
        level = next((level for level in pixel_counts if are_similar_intensities(level, value, maximum)), value)
        pixel_counts[level] = pixel_counts.get(level, 0) + counts[index]
    intensity_levels = [level for level, count in pixel_counts.items() if count >= _MIN_LEVEL_PIXELS]
    if is_lossy:
        return intensity_levels
    # The slopes and ridges of a wide blur are almost flat too, but neither constant nor frequent.
    return [
        level
        for level in intensity_levels
        if np.count_nonzero(centers[ranges == 0] == level) >= _MIN_LEVEL_PIXELS
        or _is_histogram_peak(brightness[len(brightness) // 2], int(compute_brightness(np.array(level))), maximum)
    ]


def _has_scattered_values(values: NDArray[Any], levels: NDArray[Any], counts: NDArray[Any], maximum: int) -> bool:
    neighborhoods = _sample_neighborhoods(values, ~np.isin(values, (0, levels[1:][counts[1:].argmax()])))
    centers = neighborhoods[len(neighborhoods) // 2]
    equal_counts = (neighborhoods == centers).sum(0)
    is_isolated = equal_counts <= 2 * 3 ** (values.ndim - 2)  # a curve has 3 in each neighborhood, and a surface 9
    _, level_indices, level_counts = np.unique(centers, return_inverse=True, return_counts=True)
    scattered_count = np.count_nonzero(np.bincount(level_indices, is_isolated) >= _MIN_PIXEL_FRACTION * level_counts)
    scattered_fraction = scattered_count / (len(level_counts) + 2)

    has_interior = (
        np.bincount(level_indices, equal_counts == len(neighborhoods)) > _MIN_INTERIOR_FRACTION * level_counts
    )
    if scattered_count == 0 or has_interior.all():
        return False
    channels = unpack_rgb(neighborhoods[:, ~has_interior[level_indices]])
    center_channels = channels[:, len(neighborhoods) // 2]
    center_brightness = center_channels.max(0) / maximum
    is_between = ((channels.min(1) < center_channels) & (center_channels < channels.max(1))).any(0)
    if scattered_count >= _MANY_SCATTERED_VALUES and scattered_fraction >= 0.5:
        return bool(is_between.mean() >= _MIN_PIXEL_FRACTION)
    # A few values are blended only if they coat the edges, or are noise around both black and white.
    is_intermediate = np.abs(center_brightness - 0.5) < 0.5 - _NOISE_BAND
    if is_intermediate.any():
        is_edge_effect = is_between[is_intermediate].mean() >= _MIN_COATING_FRACTION
    else:
        is_edge_effect = center_brightness.min() < 0.5 < center_brightness.max()
    return bool(is_edge_effect and scattered_fraction >= 0.25)


def is_lossy_file(source: object) -> bool:
    return get_suffix(Path(str(source))) in JPEG_SUFFIXES


def find_blended_values(
    values: NDArray[Any], source: object, levels: NDArray[Any], counts: NDArray[Any]
) -> list[int] | None:
    """Return the foreground values from which a ``(*spatial)`` mask was blended, or None if its values are exact.

    The list is empty if all structures are too thin to have a flat interior. ``source`` is the mask's file;
    ``levels`` and ``counts`` are its unique values and their pixel counts.
    """
    brightness = compute_brightness(levels)
    maximum = int(brightness.max())
    if is_lossy_file(source) and len(levels) > 1 and (len(levels) > 2 or maximum < _DISPLAY_RANGES[0][0]):
        return _find_foreground_values(values, maximum, is_lossy=True)
    is_display_range = any(low <= maximum <= high for low, high in _DISPLAY_RANGES)
    if len(levels) < _MIN_BLENDED_VALUE_COUNT or levels[0] < 0 or not is_display_range:
        return None
    if not _has_scattered_values(values, levels, counts, maximum):
        return None
    intensity_levels = _find_foreground_values(values, maximum, is_lossy=False)
    if intensity_levels or brightness[np.argmax(counts * (brightness > maximum / 2))] >= (1 - _NOISE_BAND) * maximum:
        return intensity_levels
    # Without a dominant value, these are either thin lines or a dense field of one-pixel instances.
    is_foreground = compute_brightness(values) > _TAIL_BAND * maximum
    return [] if 2 * ndimage.binary_erosion(is_foreground).sum() < is_foreground.sum() else None
