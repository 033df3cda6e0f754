"""A sheet of preprocessed images with their masks or classes, for checking a dataset by eye."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evseg.export.overlays import WINDOW_PERCENTILES
from evseg.plan import Plan
from evseg.utils.files import write_bytes
from evseg.utils.labels import IGNORE_INDEX

MAX_TILE_COUNT = 24

_COLUMN_COUNT = 4
_TILE_INCHES = 3.6
_MASK_OPACITY = 0.55
_IGNORED_COLOR = (0.5, 0.5, 0.5)
_MAX_LEGEND_ENTRIES = 40
_MAX_TITLE_LENGTH = 48


class Tile(NamedTuple):
    """
    Attributes:
        title: the case's name and role.
        image: the ``(channel, row, column)`` network input.
        classes: ``(row, column)`` class indices with the same field of view; None in classification.
    """

    title: str
    image: NDArray[Any]
    classes: NDArray[Any] | None = None


def _render_image(image: NDArray[Any], plan: Plan) -> NDArray[Any]:
    """Return ``(row, column, 3)`` in [0, 1]: the original colors, or the first channel in its own window."""
    if plan.intensity == "rgb":
        pixels = np.moveaxis(image, 0, -1) * plan.std + plan.mean
    else:
        low, high = np.percentile(image[0], WINDOW_PERCENTILES)
        pixels = (image[0, :, :, None] - low) / ((high - low) or 1)
    return np.broadcast_to(pixels[..., :3], (*image.shape[1:], 3)).clip(0, 1)


def _create_class_colors(class_count: int) -> NDArray[np.float64]:
    """Return RGBA for each class index, and for ``IGNORE_INDEX`` in the last row. The background is transparent."""
    from matplotlib.colors import hsv_to_rgb

    golden_ratio_hues = (0.5 + 0.618 * np.arange(class_count - 1)) % 1
    colors = [(0, 0, 0), *(hsv_to_rgb((hue, 1, 1)) for hue in golden_ratio_hues), _IGNORED_COLOR]
    return np.column_stack([colors, [0, *[_MASK_OPACITY] * class_count]])


def write_contact_sheet(path: Path, tiles: Sequence[Tile], plan: Plan) -> None:
    """Write a PNG with each image, and beside it, for segmentation, the image under its mask."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    has_masks = plan.task == "segmentation"
    column_count = _COLUMN_COUNT if has_masks else 2 * _COLUMN_COUNT
    row_count = math.ceil(len(tiles) / column_count)
    size = (_TILE_INCHES * _COLUMN_COUNT, 0.6 * _TILE_INCHES * row_count + 0.6 * has_masks)
    figure = Figure(size, layout="constrained")
    colors = _create_class_colors(len(plan.class_names))
    for index, tile in enumerate(tiles):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        axes.set_axis_off()
        title = "\n".join(
            line[-_MAX_TITLE_LENGTH * _COLUMN_COUNT // column_count :] for line in tile.title.splitlines()
        )
        axes.set_title(title.encode(errors="replace").decode(), fontsize=9, parse_math=False)
        image = _render_image(tile.image, plan)
        height, width = image.shape[:2]
        axes.imshow(image, extent=(0, width, height, 0))
        if tile.classes is not None:
            extent = (1.02 * width, 2.02 * width, height, 0)
            axes.imshow(image, extent=extent)
            axes.imshow((255 * colors).astype(np.uint8)[tile.classes], extent=extent, interpolation="nearest")
            axes.set_xlim(0, extent[1])
    if has_masks:
        labels = dict(enumerate(plan.class_names[1 : _MAX_LEGEND_ENTRIES + 1], 1))
        if any(np.any(tile.classes == IGNORE_INDEX) for tile in tiles):
            labels[IGNORE_INDEX] = "ignored"
        handles = [Patch(color=tuple(colors[index, :3])) for index in labels]
        legend = figure.legend(handles, list(labels.values()), loc="outside lower center", ncols=8, frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    write_bytes(path, buffer.getvalue())
