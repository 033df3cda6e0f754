"""The legend and the scale bar of ``_overlay.png``. They are drawn inside the image, which keeps its size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from evseg.export.layers import NOVEL_COLOR, NOVEL_CONTRAST_COLOR, Color, get_uncertainty_colormap

_MIN_FONT_SIZE = 9
_PIXELS_PER_FONT_SIZE = 64
_MAX_COVERED_FRACTION = 0.15
_MAX_SCALE_BAR_FRACTION = 0.2
_MAX_LABEL_LENGTH = 24
_BACKGROUND = (255, 255, 255, 225)
_UNITS = ((1.0, "mm"), (1e-3, "\u00b5m"), (1e-6, "nm"))


def compute_scale_bar(pixel_width: float, max_length: float) -> tuple[int, str]:
    """Return the pixel length and the label of the longest bar of 1, 2 or 5 times a power of ten millimetres."""
    max_millimetres = pixel_width * max_length
    power = 10.0 ** math.floor(math.log10(max_millimetres))
    millimetres = power * next((step for step in (5, 2) if step * power <= max_millimetres), 1)
    unit_size, unit = next((item for item in _UNITS if millimetres >= item[0]), _UNITS[-1])
    return round(millimetres / pixel_width), f"{millimetres / unit_size:g} {unit}"


@lru_cache(maxsize=256)
def _render_text(text: str, font_size: int) -> Image.Image:
    from matplotlib import get_data_path

    font = ImageFont.truetype(Path(get_data_path()) / "fonts/ttf/DejaVuSans.ttf", font_size)
    text = " ".join(text.split())
    image = Image.new("RGBA", (math.ceil(font.getlength(text)) + 1, font_size * 4 // 3))
    ImageDraw.Draw(image).text((0, image.height // 2), text, "black", font, "lm")
    return image


def _render_outline_swatch(color: Color, size: int) -> Image.Image:
    swatch = Image.new("RGBA", (size, size), (150, 150, 150))
    ImageDraw.Draw(swatch).rectangle((1, 1, size - 2, size - 2), outline=color, width=max(2, size // 6))
    return swatch


def _render_novel_swatch(size: int) -> Image.Image:
    colors = np.array([(*NOVEL_COLOR, 255)] * 3 + [(*NOVEL_CONTRAST_COLOR, 255)], np.uint8)
    return Image.fromarray(colors[np.indices((size, size)).sum(0) // max(1, size // 10) % len(colors)])


def _arrange_entries(entries: Sequence[Sequence[Image.Image]], font_size: int, max_width: int) -> Image.Image:
    """Arrange the entries in rows of up to ``max_width`` pixels. An entry's images stay in one row."""
    gap, row_height = font_size // 3, font_size * 3 // 2
    positions = []
    left = top = width = 0
    for entry in entries:
        if left and left + sum(image.width + gap for image in entry) + gap > max_width:
            left, top = 0, top + row_height
        for image in entry:
            positions.append((image, (left + gap, top + (row_height - image.height) // 2)))
            left += gap + image.width
        width = max(width, left + gap)
        left += 2 * gap
    legend = Image.new("RGBA", (width, top + row_height), _BACKGROUND)
    for image, position in positions:
        legend.alpha_composite(image, position)
    return legend


def draw_legend(
    overlay: Image.Image, classes: Sequence[tuple[str, Color]], has_novel_region: bool, pixel_width: float | None
) -> None:
    """Draw in the bottom left corner. If that covers too much, omit the classes, then all but the scale bar, then all.

    Args:
        overlay: an RGB image, modified in place.
        classes: the name and the outline color of each class in the image.
        has_novel_region: whether to explain the hatching.
        pixel_width: in millimetres. None omits the scale bar.
    """
    font_size = max(_MIN_FONT_SIZE, min(overlay.width, 2 * overlay.height) // _PIXELS_PER_FONT_SIZE)
    scale_entries = []
    if pixel_width:
        length, label = compute_scale_bar(pixel_width, _MAX_SCALE_BAR_FRACTION * overlay.width)
        scale_entries.append([Image.new("RGBA", (length, font_size // 3), "black"), _render_text(label, font_size)])
    colorbar = Image.fromarray(get_uncertainty_colormap()[None]).resize((3 * font_size, font_size))
    map_entries = [[_render_text("uncertainty 0", font_size), colorbar, _render_text("1", font_size)]]
    if has_novel_region:
        map_entries.append([_render_novel_swatch(font_size), _render_text("novel", font_size)])
    class_entries = [
        [_render_outline_swatch(color, font_size), _render_text(name[:_MAX_LABEL_LENGTH], font_size)]
        for name, color in classes
    ]
    for entries in filter(
        None, (scale_entries + class_entries + map_entries, scale_entries + map_entries, scale_entries)
    ):
        legend = _arrange_entries(entries, font_size, overlay.width)
        is_inside = legend.width <= overlay.width and legend.height <= overlay.height
        if is_inside and math.prod(legend.size) <= _MAX_COVERED_FRACTION * math.prod(overlay.size):
            overlay.paste(legend, (0, overlay.height - legend.height), legend)
            return
