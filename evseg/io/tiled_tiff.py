"""Reads regions of the tiled TIFF files that OpenSlide misreads: OME-TIFF, SubIFD levels, channel pages, 16 bits."""

from __future__ import annotations

import math
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import PHOTOMETRIC

from evseg.io.images import has_alpha
from evseg.io.scan import get_white_level
from evseg.io.tiff import list_scenes
from evseg.utils.errors import UserError

_STATISTICS_REGION_SIZE = 2048
_SUPPORTED_PHOTOMETRICS = (PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.YCBCR)


def has_only_channel_axes(series: tifffile.TiffPageSeries) -> bool:
    """Return whether ``series`` is one plane, and not a Z stack or a time series."""
    return set(series.axes) <= set("YXCSEQI")


class TiledTiff:
    """The first scene of a tiled TIFF file.

    Attributes:
        level_dimensions: the width and height of each level, largest first.
        level_downsamples: the full-resolution pixels per pixel of each level.
        channel_count: without alpha.
        white_level: the value of full intensity, which is the same for all regions.
    """

    def __init__(self, path: Path) -> None:
        with tifffile.TiffFile(path) as tiff:
            series = list_scenes(tiff)[0][0]
            if not has_only_channel_axes(series) or series.keyframe.photometric not in _SUPPORTED_PHOTOMETRICS:
                raise UserError(
                    f"{path}: has the axes {series.axes} and photometric {series.keyframe.photometric}, but a "
                    "slide must be one plane of RGB or greyscale channels. Save that plane as a file."
                )
            self._pages_by_level: list[list[Any]] = [list(level) for level in series.levels]
            keyframes = [pages[0].keyframe for pages in self._pages_by_level]
            self._decoders = [keyframe.decode for keyframe in keyframes]  # creating one needs the open file
        self.level_dimensions = [(page.imagewidth, page.imagelength) for page in keyframes]
        self.level_downsamples = [
            float(np.divide(self.level_dimensions[0], dimensions).mean()) for dimensions in self.level_dimensions
        ]
        self._dtype = series.dtype
        self.white_level = 255.0 if self._dtype == np.uint8 else self._measure_white_level()
        self._has_alpha = bool(keyframes[0].extrasamples) and has_alpha(keyframes[0], self._read_sample(), False)
        self.channel_count = len(self._pages_by_level[0]) * keyframes[0].samplesperpixel - self._has_alpha

    def _read_sample(self) -> NDArray[Any]:
        width, height = np.minimum(self.level_dimensions[-1], _STATISTICS_REGION_SIZE)
        return np.moveaxis(self._read_channels(-1, 0, 0, width, height), -1, 0)

    def _measure_white_level(self) -> float:
        width, height = self.level_dimensions[-1]
        size = _STATISTICS_REGION_SIZE
        maxima = [
            self._read_channels(-1, left, top, min(size, width - left), min(size, height - top)).max()
            for top, left in product(range(0, height, size), range(0, width, size))
        ]
        return get_white_level(np.array(maxima))

    def _read_page(self, page: Any, level: int, left: int, top: int, width: int, height: int) -> NDArray[Any]:
        keyframe = page.keyframe
        tile_height = keyframe.tilelength or keyframe.rowsperstrip
        tile_width = keyframe.tilewidth or keyframe.imagewidth
        row_count = math.ceil(keyframe.imagelength / tile_height)
        column_count = math.ceil(keyframe.imagewidth / tile_width)
        plane_count, *_, sample_count = keyframe.shaped
        is_brightfield = keyframe.photometric != PHOTOMETRIC.MINISBLACK and self._dtype == np.uint8
        region = np.full((height, width, plane_count, sample_count), 255 * is_brightfield, self._dtype)
        rows = range(top // tile_height, math.ceil((top + height) / tile_height))
        columns = range(left // tile_width, math.ceil((left + width) / tile_width))
        with open(page.parent.filehandle.path, "rb") as file:
            for plane, row, column in product(range(plane_count), rows, columns):
                index = (plane * row_count + row) * column_count + column
                if not page.databytecounts[index]:  # a tile that was not scanned
                    continue
                file.seek(page.dataoffsets[index])
                encoded = file.read(page.databytecounts[index])
                tile = self._decoders[level](encoded, index, jpegtables=page.jpegtables)[0][0]
                y, x = row * tile_height - top, column * tile_width - left
                visible = tile[max(-y, 0) : height - y, max(-x, 0) : width - x]
                region[max(y, 0) :, max(x, 0) :, plane][: visible.shape[0], : visible.shape[1]] = visible
        return region.reshape(height, width, -1)

    def _read_channels(self, level: int, left: int, top: int, width: int, height: int) -> NDArray[Any]:
        pages = self._pages_by_level[level]
        return np.concatenate([self._read_page(page, level, left, top, width, height) for page in pages], -1)

    def read(self, level: int, left: int, top: int, width: int, height: int) -> NDArray[Any]:
        """Return ``(row, column, channel)`` of a region in the level's pixels. Transparent pixels become white."""
        pixels = self._read_channels(level, left, top, width, height)
        if not self._has_alpha:
            return pixels
        opacity = pixels[..., -1:] / np.float32(self.white_level)
        return (pixels[..., :-1] * opacity + self.white_level * (1 - opacity)).astype(self._dtype)
