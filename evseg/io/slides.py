"""Detects whole-slide images, and reads their regions at any resolution."""

from __future__ import annotations

import math
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from evseg.io.paths import SLIDE_SUFFIXES, TIFF_SUFFIXES, get_suffix
from evseg.io.scan import MAX_PIXELS, Scan, wrap_read_errors
from evseg.io.tiff import is_slide_series, list_scenes, read_tiff_spacing
from evseg.io.tiled_tiff import TiledTiff, has_only_channel_axes
from evseg.utils.errors import UserError, require_extra

Box = tuple[float, float, float, float]
"""Left, top, right and bottom."""

_PROBE_SCRIPT = """import sys
sys.path = [entry for entry in sys.path if entry]  # the working directory may be a dataset
import openslide
openslide.OpenSlide(sys.argv[1]).read_region((0, 0), 0, (1, 1))
"""
_MAX_MICRONS_PER_PIXEL = 50
"""A larger value in the metadata is a print resolution, not a scanner's pixel size."""
_DOWNSAMPLE_TOLERANCE = 1.01
_MIN_GLASS_INTENSITY = 190
_MAX_GLASS_CHROMA = 8
_MAX_GLASS_CONTRAST = 4
"""The range of a channel in a 3 x 3 neighbourhood of a thumbnail. Scanner noise averages to less."""


def _has_vendor_format(path: Path) -> bool:
    with suppress(ImportError):
        import openslide

        return openslide.OpenSlide.detect_format(path) not in (None, "generic-tiff")
    return False


def is_slide(path: Path) -> bool:
    """Return whether ``path`` is a slide in a scanner's format, or a pyramidal or very large tiled TIFF file."""
    if get_suffix(path) in TIFF_SUFFIXES:
        with suppress(Exception), tifffile.TiffFile(path) as tiff:  # a corrupt file is reported when it is read
            series = list_scenes(tiff)[0][0]
            if is_slide_series(series):
                return has_only_channel_axes(series) or series.keyframe.size > MAX_PIXELS
            return any(item.keyframe.is_tiled for item in tiff.series) and (tiff.is_svs or _has_vendor_format(path))
    return get_suffix(path) in SLIDE_SUFFIXES


def _is_read_by_openslide(path: Path) -> bool:
    """OpenSlide reads a TIFF file of no known vendor as 8-bit RGB, with one top-level page for each level."""
    if get_suffix(path) not in TIFF_SUFFIXES:
        return True
    with tifffile.TiffFile(path) as tiff:
        if tiff.is_ome:
            return False
        page = tiff.pages.first
        is_single_page = len(list_scenes(tiff)[0][0]) == 1 and not page.subifds
        is_plain = page.is_tiled and is_single_page and page.dtype == np.uint8 and page.samplesperpixel <= 3
        return is_plain or tiff.is_svs or _has_vendor_format(path)


@cache
def _check_openslide_crash(path: Path, version: object) -> None:
    """Open a slide in a child process first: some invalid headers crash OpenSlide, which would end the whole run.

    An error that OpenSlide raises is left to the caller. ``version`` makes the cache notice a replaced file.
    """
    result = subprocess.run([sys.executable, "-c", _PROBE_SCRIPT, path], capture_output=True, check=False)
    if result.returncode not in (0, 1):
        raise ValueError(f"it crashes OpenSlide with exit status {result.returncode}")


class _OpenSlideFile:
    """The part of a slide within ``openslide.bounds-*``, which QuPath shows. Its interface is that of ``TiledTiff``."""

    channel_count = 3
    white_level = 255.0

    def __init__(self, path: Path) -> None:
        with require_extra("slides"):
            import openslide

        _check_openslide_crash(path, path.stat().st_ctime_ns)
        self._file = openslide.OpenSlide(path)
        self.properties = self._file.properties
        defaults = zip(("x", "y", "width", "height"), (0, 0, *self._file.dimensions), strict=True)
        self._left, self._top, width, height = (
            int(self.properties.get(f"openslide.bounds-{name}", default)) for name, default in defaults
        )
        self.level_downsamples = self._file.level_downsamples
        self.level_dimensions = [
            (min(level_width, math.ceil(width / downsample)), min(level_height, math.ceil(height / downsample)))
            for (level_width, level_height), downsample in zip(
                self._file.level_dimensions, self.level_downsamples, strict=True
            )
        ]

    def read(self, level: int, left: int, top: int, width: int, height: int) -> NDArray[Any]:
        downsample = self.level_downsamples[level]
        origin = (self._left + round(left * downsample), self._top + round(top * downsample))
        region = self._file.read_region(origin, level, (width, height))
        image = Image.new("RGB", region.size, "white")
        image.paste(region, mask=region)
        return np.asarray(image)


def _resize_region(pixels: NDArray[Any], size: tuple[int, int], box: Box) -> NDArray[Any]:
    if pixels.dtype == np.uint8 and pixels.shape[-1] == 3:
        return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR, box))
    channels = [Image.fromarray(channel.astype(np.float32)) for channel in np.moveaxis(pixels, -1, 0)]
    resized = np.stack([np.asarray(channel.resize(size, Image.Resampling.BILINEAR, box)) for channel in channels], -1)
    return resized if pixels.dtype.kind == "f" else resized.round().astype(pixels.dtype)


class Slide:
    """A whole-slide image. Coordinates start at the top left corner of the scanned area.

    Attributes:
        size: the width and height at full resolution.
        channel_count: of :meth:`read_scan`.
        spacing: the pixel height and width in millimetres, if the file specifies them.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with wrap_read_errors(path):
            self._file = _OpenSlideFile(path) if _is_read_by_openslide(path) else TiledTiff(path)
            self.spacing = self._read_spacing()
        self.size: tuple[int, int] = self._file.level_dimensions[0]
        self.channel_count: int = self._file.channel_count

    def _read_spacing(self) -> tuple[float, ...] | None:
        microns_per_pixel = [0.0]
        with suppress(tifffile.TiffFileError), tifffile.TiffFile(self.path) as tiff:
            if spacing := read_tiff_spacing(tiff):
                return spacing
            page = list_scenes(tiff)[0][0].keyframe
            if page.resolutionunit == tifffile.RESUNIT.CENTIMETER and all(page.resolution):
                microns_per_pixel = [1000 / count for count in page.get_resolution(tifffile.RESUNIT.MILLIMETER)[::-1]]
        if isinstance(self._file, _OpenSlideFile):
            microns_per_pixel = [float(self._file.properties.get(f"openslide.mpp-{axis}", 0)) for axis in "yx"]
        if all(0 < microns < _MAX_MICRONS_PER_PIXEL for microns in microns_per_pixel):
            return tuple(microns / 1000 for microns in microns_per_pixel)
        return None

    def _read_pixels(self, box: Box, size: tuple[int, int]) -> NDArray[Any]:
        downsample = (box[2] - box[0]) / size[0]
        level_downsamples = self._file.level_downsamples
        level = max(0, int(np.searchsorted(level_downsamples, downsample * _DOWNSAMPLE_TOLERANCE, "right")) - 1)
        level_width, level_height = self._file.level_dimensions[level]
        box_left, box_top, box_right, box_bottom = (coordinate / level_downsamples[level] for coordinate in box)

        # The margin covers the support of the resampling filter, so that adjacent regions have no boundary artifacts.
        margin = math.ceil(downsample / level_downsamples[level]) + 1
        left = max(0, math.floor(box_left) - margin)
        top = max(0, math.floor(box_top) - margin)
        right = min(level_width, math.ceil(box_right) + margin)
        bottom = min(level_height, math.ceil(box_bottom) + margin)
        with wrap_read_errors(self.path):
            region = self._file.read(level, left, top, right - left, bottom - top)
        crop_right, crop_bottom = min(box_right, right) - left, min(box_bottom, bottom) - top
        crop_box = (min(box_left - left, crop_right), min(box_top - top, crop_bottom), crop_right, crop_bottom)
        return _resize_region(region, size, crop_box)

    def read_scan(self, box: Box, size: tuple[int, int]) -> Scan:
        """Return ``box``, given in full-resolution pixels, resized to ``size`` (x, y), with the file's channels."""
        return Scan(np.moveaxis(self._read_pixels(box, size), -1, 0), white_level=self._file.white_level)

    def read_region(self, box: Box, size: tuple[int, int]) -> NDArray[np.uint8]:
        """Return the region of :meth:`read_scan` for display: 8-bit ``(row, column, 3)``."""
        pixels = self._read_pixels(box, size)
        if pixels.shape[-1] != 3:
            pixels = pixels.mean(-1, keepdims=True).repeat(3, -1)
        if pixels.dtype == np.uint8:
            return pixels
        return (pixels * (255 / self._file.white_level)).round().clip(0, 255).astype(np.uint8)


def read_whole_slide(path: Path) -> Scan:
    """Read a slide of at most ``MAX_PIXELS`` as a 2D image."""
    slide = Slide(path)
    if math.prod(slide.size) > MAX_PIXELS:
        raise UserError(
            f"{path}: is a slide of {slide.size[0]} x {slide.size[1]} pixels, which only evseg predict reads. "
            f"Export regions of at most {MAX_PIXELS // 10**6} million pixels."
        )
    return Scan(slide.read_scan((0, 0, *slide.size), slide.size).pixels, spacing=slide.spacing)


def count_textured_pixels(thumbnail: NDArray[np.uint8]) -> int:
    """Estimate the tissue area of ``(row, column, 3)`` RGB, whatever the colour of its background."""
    return int(np.count_nonzero(ndimage.morphological_gradient(thumbnail, (3, 3, 1)).max(-1) > _MAX_GLASS_CONTRAST))


def has_tissue(thumbnail: NDArray[np.uint8]) -> bool:
    """Return False only if ``(row, column, 3)`` RGB is bright, neutral and without structure, as bare glass is."""
    minimum = thumbnail.min(-1)
    if minimum.min() < _MIN_GLASS_INTENSITY or (thumbnail.max(-1) - minimum).max() > _MAX_GLASS_CHROMA:
        return True
    return count_textured_pixels(thumbnail) > 0
