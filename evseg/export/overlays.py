"""Rendered images of a case: its overlay, and the report's layers with their index."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from evseg.export.layers import LAYER_DIRECTORY, get_outline_colors, render_map_layers, write_layers
from evseg.export.legend import draw_legend
from evseg.export.rasters import encode_png
from evseg.export.regions import find_regions
from evseg.export.result import CaseResult
from evseg.io.geometry import to_canonical
from evseg.io.scan import Scan, get_white_level
from evseg.utils.files import write_bytes

_PLANE_NAMES = ("axial", "coronal", "sagittal")
"""The plane whose slices are indexed by each axis of :func:`_to_display_axes`."""

_MAX_LAYER_SIZE = 2048
_MIN_VOLUME_LINE_LAYER_SIZE = 192
_MAX_SPRITE_PIXELS = 2**22
_MAX_SPRITE_HEIGHT = 16000
WINDOW_PERCENTILES = (0.5, 99.5)
_WINDOW_SAMPLE_COUNT = 2**18


def _to_display_axes(array: NDArray[Any], scan: Scan) -> NDArray[Any]:
    """Return ``(slice, row, column)``: for a volume, from the patient's superior, anterior and right side."""
    if scan.affine is None:
        return array[None]
    return to_canonical(array[None], scan)[0].T[::-1, ::-1, ::-1]


def _estimate_window(pixels: NDArray[Any]) -> NDArray[np.float64]:
    # An odd step avoids sampling the same columns in every row.
    step = (1 + pixels.size // _WINDOW_SAMPLE_COUNT) | 1
    return np.percentile(pixels.flat[::step] * 1.0, WINDOW_PERCENTILES)


def _render_image(result: CaseResult) -> NDArray[np.uint8]:
    """Return the scan as 8-bit ``(slice, row, column, channel)``, with one or three channels."""
    scan = result.scan
    if scan.affine is None and len(scan.pixels) == 3:
        pixels = scan.pixels
        low, high = 0.0, get_white_level(pixels)
    else:
        pixels = scan.pixels[:1]
        low, high = result.plan.get_clip_ranges()[0] or _estimate_window(pixels)
    slices = np.stack([_to_display_axes(channel, scan) for channel in pixels], -1)
    if slices.dtype == np.uint8 and (low, high) == (0, 255):
        return slices
    scale = np.float32(255 / ((high - low) or 1))
    return ((slices - np.float32(low)) * scale).clip(0, 255).astype(np.uint8)


class _CaseRenderer:
    """Renders a case's slices. A sprite is an image file with several slices, stacked vertically."""

    def __init__(self, result: CaseResult) -> None:
        self._plan = result.plan
        self._is_volume = result.scan.affine is not None
        maps = {name: getattr(result.maps, name) for name in ("seg", "uncertainty", "review", "novel", "instances")}
        maps["label"] = result.label
        self.arrays = {name: _to_display_axes(array, result.scan) for name, array in maps.items() if array is not None}
        self.arrays["image"] = _render_image(result)
        self.shape = self.arrays["seg"].shape
        self.stride = math.ceil(max(self.shape) / _MAX_LAYER_SIZE)
        # A plane that is one pixel wide shows nothing.
        self.axes = [axis for axis in range(3) if np.delete(self.shape, axis).min() > 1] or [0]
        self.spacing = result.spacing and (result.spacing[::-1] if self._is_volume else (1, *result.spacing))
        self._full_size_layers: dict[str, Image.Image] | None = None

    def find_initial_slice(self, axis: int) -> int:
        """Return the index of the slice with most to review, or of the central slice if there is nothing."""
        counts = self.arrays["review"].sum(tuple({0, 1, 2} - {axis})) if self._is_volume else np.zeros(self.shape[axis])
        return int(counts.argmax()) if counts.any() else len(counts) // 2

    def _render_layers(self, axis: int, region: tuple[slice, ...], line_upsample: int = 1) -> dict[str, Image.Image]:
        arrays = {
            name: np.ascontiguousarray(np.moveaxis(array, axis, 0)[region]) for name, array in self.arrays.items()
        }
        pixels = arrays["image"].reshape(-1, *arrays["image"].shape[2:])
        image = Image.fromarray(pixels if pixels.shape[-1] == 3 else pixels[..., 0])
        return {"image": image, **render_map_layers(arrays, self._plan, line_upsample)}

    def write_plane(self, axis: int, case_directory: Path) -> dict[str, Any]:
        """Write the sprites of one plane, and return its entry in the layer index."""
        height, width = np.delete(self.shape, axis).tolist()
        line_upsample = math.ceil(_MIN_VOLUME_LINE_LAYER_SIZE / max(height, width)) if self._is_volume else 1
        capacity = min(_MAX_SPRITE_PIXELS // (height * width), _MAX_SPRITE_HEIGHT // (height * line_upsample))
        slices_per_sprite = max(1, capacity)
        subsample = slice(None, None, self.stride)
        bitmasks = []
        for index, start in enumerate(range(0, self.shape[axis], slices_per_sprite)):
            region = (slice(start, start + slices_per_sprite), subsample, subsample)
            layers = self._render_layers(axis, region, line_upsample)
            bitmasks.append(write_layers(layers, case_directory, f"{_PLANE_NAMES[axis]}_{index}"))
            if self.shape[axis] == self.stride == line_upsample == 1:
                self._full_size_layers = layers
        return {"name": _PLANE_NAMES[axis], "axis": axis, "slices_per_sprite": slices_per_sprite, "bitmasks": bitmasks}

    def render_overlay(self, downsample: int) -> Image.Image:
        """Composite the initial slice of the first plane. ``downsample`` is that of a slide's overview."""
        axis = self.axes[0]
        slice_index = self.find_initial_slice(axis)
        layers = self._full_size_layers or self._render_layers(axis, (slice(slice_index, slice_index + 1),))
        overlay = layers["image"].convert("RGB")
        for name in ("uncertainty", "novel", "outline"):
            if name in layers:
                box = layers[name].getbbox()
                layer = layers[name].crop(box).convert("RGBA")
                overlay.paste(layer, box, layer)
        outline_counts = layers["outline"].histogram()[1:] if "outline" in layers else []
        classes = zip(self._plan.class_names[1:], get_outline_colors(self._plan), outline_counts, strict=False)
        pixel_width = downsample * float(np.delete(self.spacing, axis)[1]) if self.spacing else None
        draw_legend(overlay, [(name, color) for name, color, count in classes if count], "novel" in layers, pixel_width)
        return overlay


def write_overlays(result: CaseResult, case_directory: Path, slide_index: Mapping[str, Any] | None = None) -> None:
    """Write the report's ``layers/``, and ``_overlay.png``: for a volume, the slice with the largest review region.

    An audited case, which has a ``label``, gets only the layers.
    For a slide, ``result`` is its overview, and ``slide_index`` is the result of :meth:`TileWriter.write`.
    """
    renderer = _CaseRenderer(result)
    index = {
        "shape": renderer.shape,
        "spacing": renderer.spacing and [float(size) for size in renderer.spacing],
        "stride": renderer.stride,
        "initial_point": [renderer.find_initial_slice(axis) for axis in range(3)],
        "planes": [renderer.write_plane(axis, case_directory) for axis in renderer.axes],
        **(slide_index or find_regions(renderer.arrays["review"], renderer.arrays["novel"])),
    }
    # A page that is opened from disk can load scripts, but cannot fetch JSON.
    script = f"document.currentScript.layerIndex = {json.dumps(index, separators=(',', ':'))};\n"
    write_bytes(case_directory / LAYER_DIRECTORY / "index.js", script.encode())
    if result.label is None:
        overlay = renderer.render_overlay(slide_index["stride"] if slide_index else 1)
        write_bytes(case_directory / f"{result.name}_overlay.png", encode_png(np.asarray(overlay)))
