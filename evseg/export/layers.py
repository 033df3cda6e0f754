"""The colours and the image files of the layers that the report composites in the browser."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from evseg.io.masks import to_class_indices
from evseg.plan import Plan
from evseg.utils.files import write_bytes

Color = tuple[int, int, int]

LAYER_DIRECTORY = "layers"
REPORT_LAYERS = ("image", "uncertainty", "review", "novel", "label", "outline")
"""From bottom to top. Bit ``i`` of a layer bitmask is set if ``REPORT_LAYERS[i]`` has a file."""

REVIEW_COLOR = (255, 176, 0)
NOVEL_COLOR = (0, 255, 210)
NOVEL_CONTRAST_COLOR = (0, 60, 70)
_OUTLINE_COLORS = ((255, 255, 255), (86, 180, 233), (204, 121, 167), (0, 114, 178), (213, 94, 0), (240, 228, 66))
_FIRST_LABEL_COLOR = (0, 230, 80)
_BLACK = (0, 0, 0)
_TRANSPARENT = (0, 0, 0, 0)
_MAX_PALETTE_INDEX = 255

_MAX_UNCERTAINTY_ALPHA = 170
_ALPHA_RAMP_START = 0.15
_ALPHA_RAMP_WIDTH = 0.45
_REVIEW_ALPHA_IN_NOVEL_REGION = 48
_LABEL_FILL_ALPHA = 60

_HATCH_PERIOD = 16
"""In line widths. It divides the tile size, so that lines continue across tiles."""
_PIXELS_PER_HATCH_WIDTH = 1024
_JPEG_QUALITY = 90


def get_outline_colors(plan: Plan) -> list[Color]:
    """Return the color of each foreground class. Stained tissue is bright, so for RGB images the first is black."""
    colors = (_BLACK, *_OUTLINE_COLORS) if plan.intensity == "rgb" else _OUTLINE_COLORS
    return list(islice(cycle(colors), len(plan.class_names) - 1))


def get_label_colors(plan: Plan) -> list[Color]:
    """Return the color of each foreground class in an audited mask. Black or white would not show as a fill."""
    return [_FIRST_LABEL_COLOR, *islice(cycle(_OUTLINE_COLORS[1:]), len(plan.class_names) - 2)]


@cache
def get_uncertainty_colormap() -> NDArray[np.uint8]:
    """Return RGBA for 256 levels of the uncertainty's square root: viridis, transparent at low uncertainty."""
    from matplotlib import colormaps

    levels = np.linspace(0, 1, 256)
    colors = colormaps["viridis"](levels, bytes=True)
    colors[:, 3] = _MAX_UNCERTAINTY_ALPHA * np.clip((levels - _ALPHA_RAMP_START) / _ALPHA_RAMP_WIDTH, 0, 1)
    return colors


def _find_boundaries(*labels: NDArray[Any]) -> NDArray[np.bool_]:
    """Return the pixels that differ from an in-plane neighbour in any of the ``(slice, row, column)`` arrays."""
    is_boundary = np.zeros(labels[0].shape, bool)
    for label in labels:
        for current, previous in ((np.s_[:, 1:], np.s_[:, :-1]), (np.s_[:, :, 1:], np.s_[:, :, :-1])):
            is_different = label[current] != label[previous]
            is_boundary[current] |= is_different
            is_boundary[previous] |= is_different
    return is_boundary


def _upsample_layer(array: NDArray[Any], factor: int) -> NDArray[Any]:
    return array if factor == 1 else array.repeat(factor, 1).repeat(factor, 2)


def _compute_outline(class_values: list[int], seg: NDArray[Any], *object_ids: NDArray[Any]) -> NDArray[np.uint8]:
    """Return the palette index of each foreground pixel on the in-plane boundary of its object or class, else 0."""
    is_boundary = _find_boundaries(seg, *object_ids)
    class_indices = to_class_indices(seg[is_boundary], class_values)
    outline = np.zeros(seg.shape, np.uint8)
    outline[is_boundary] = np.where(class_indices > 0, 1 + (class_indices - 1) % _MAX_PALETTE_INDEX, 0)
    return outline


def _compute_hatching(novel: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """Return palette indices: the boundary of ``novel``, and pairs of light (1) and dark (2) diagonal lines in it."""
    _, height, width = novel.shape
    line_width = math.ceil(max(height, width) / _PIXELS_PER_HATCH_WIDTH)
    diagonal_indices = 1 + np.arange(height + width) // line_width % _HATCH_PERIOD
    diagonal_indices[diagonal_indices > 2] = 0
    lines = np.lib.stride_tricks.sliding_window_view(diagonal_indices.astype(np.uint8), width)[:height]
    hatching = lines * novel
    hatching[_find_boundaries(novel) & novel] = 1
    return hatching


def _create_palette_image(indices: NDArray[np.uint8], palette: Any) -> Image.Image:
    image = Image.fromarray(indices.reshape(-1, indices.shape[-1]))
    image.putpalette(np.asarray(palette, np.uint8).tobytes(), "RGBA")
    return image


def _compute_label_layer(label: NDArray[Any], plan: Plan) -> tuple[NDArray[np.uint8], Any]:
    """Return the palette indices and the palette of a translucent fill with an opaque boundary."""
    colors = get_label_colors(plan)[: _MAX_PALETTE_INDEX // 2]
    indices = np.where(label > 0, 1 + 2 * ((label - 1) % len(colors)) + _find_boundaries(label), 0)
    palette = [(*color, alpha) for color in colors for alpha in (_LABEL_FILL_ALPHA, 255)]
    return indices.astype(np.uint8), [_TRANSPARENT, *palette]


def render_map_layers(maps: Mapping[str, NDArray[Any]], plan: Plan, line_upsample: int = 1) -> dict[str, Image.Image]:
    """Return a palette image of each layer that is not empty, with the slices stacked vertically.

    Args:
        maps: ``seg``, ``uncertainty``, ``review``, ``novel`` and optionally ``instances`` and ``label``, as
            ``(slice, row, column)``.
        plan: provides the classes.
        line_upsample: ``novel`` and ``outline`` are enlarged by this factor, so their lines are thinner than a pixel.
    """
    novel = maps["novel"]
    uncertainty_levels = (255 * np.sqrt(maps["uncertainty"])).astype(np.uint8)
    # Files are smaller with 32 levels, and with a single one where the colormap is transparent.
    uncertainty_levels = (uncertainty_levels | 7) * (uncertainty_levels > int(255 * _ALPHA_RAMP_START))
    review_indices = maps["review"].astype(np.uint8)
    labels = [_upsample_layer(maps[name], line_upsample) for name in ("seg", "instances") if name in maps]
    outline_colors = [(*color, 255) for color in get_outline_colors(plan)[:_MAX_PALETTE_INDEX]]
    review_colors = [(*REVIEW_COLOR, alpha) for alpha in (0, 255, _REVIEW_ALPHA_IN_NOVEL_REGION)]
    layers: dict[str, tuple[NDArray[np.uint8], Any]] = {
        "uncertainty": (uncertainty_levels, get_uncertainty_colormap()),
        "review": (review_indices, review_colors),
        "outline": (_compute_outline(plan.class_values, *labels), [_TRANSPARENT, *outline_colors]),
    }
    if "label" in maps:
        layers["label"] = _compute_label_layer(_upsample_layer(maps["label"], line_upsample), plan)
    if novel.any():
        # A novel region has a high uncertainty and is marked for review. Both fills would hide its tissue.
        uncertainty_levels[novel] = 0
        review_indices[novel] = 2
        novel_colors = [_TRANSPARENT, (*NOVEL_COLOR, 255), (*NOVEL_CONTRAST_COLOR, 255)]
        layers["novel"] = (_compute_hatching(_upsample_layer(novel, line_upsample)), novel_colors)
    return {name: _create_palette_image(*layer) for name, layer in layers.items() if layer[0].any()}


def write_layers(layers: Mapping[str, Image.Image], case_directory: Path, key: str) -> int:
    """Write ``layers/<layer>_<key>.png``, or ``.jpeg`` for the image, and return the layer bitmask."""
    for name, layer in layers.items():
        file_format = "jpeg" if name == "image" else "png"
        buffer = io.BytesIO()
        layer.save(buffer, file_format, quality=_JPEG_QUALITY, compress_level=1)
        write_bytes(case_directory / LAYER_DIRECTORY / f"{name}_{key}.{file_format}", buffer.getvalue())
    return sum(1 << REPORT_LAYERS.index(name) for name in layers)
