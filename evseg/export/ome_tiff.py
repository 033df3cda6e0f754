"""Pyramidal OME-TIFF from tiles that are added in any order, in bounded memory."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import IO, Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import DTypeLike, NDArray

from evseg.inferers.whole_slide import TILE_SIZE
from evseg.utils.files import open_atomic

_MAX_OVERVIEW_SIZE = 2048
_MICROMETRES_PER_MILLIMETRE = 1000


def compute_level_shapes(height: int, width: int) -> list[tuple[int, int]]:
    """Return the shape of each pyramid level: each is half the previous one, down to the size of an overview."""
    shapes = [(height, width)]
    while max(height, width) > _MAX_OVERVIEW_SIZE:
        height = math.ceil(height / 2)
        width = math.ceil(width / 2)
        shapes.append((height, width))
    return shapes


class PyramidWriter:
    """Writes one map of a slide.

    Args:
        shape: the height and width at full resolution.
        dtype: of the pixels.
        fill_value: the value of the tiles that are never added.
        temporary_file: buffers the compressed tiles until :meth:`write`. Several writers can share it.
    """

    def __init__(self, shape: tuple[int, int], dtype: DTypeLike, fill_value: int, temporary_file: IO[bytes]) -> None:
        self._level_shapes = compute_level_shapes(*shape)
        self._temporary_file = temporary_file
        self._fill_tile = np.full((TILE_SIZE, TILE_SIZE), fill_value, dtype)
        self._compressed_fill_tile = bytes(imagecodecs.deflate_encode(self._fill_tile.tobytes()))
        self._byte_ranges: dict[tuple[int, int, int], tuple[int, int]] = {}

    def add_tile(self, row: int, column: int, pixels: NDArray[Any], level: int = 0) -> None:
        """``pixels`` is cast to the writer's dtype. At the slide's edge it can be smaller than a tile."""
        tile = self._fill_tile.copy()
        tile[: pixels.shape[0], : pixels.shape[1]] = pixels
        offset = self._temporary_file.seek(0, os.SEEK_END)
        length = self._temporary_file.write(imagecodecs.deflate_encode(tile.tobytes(), level=1))
        self._byte_ranges[level, row, column] = (offset, length)

    def _read_compressed_tile(self, level: int, row: int, column: int) -> bytes:
        if not self.has_tile(level, row, column):
            return self._compressed_fill_tile
        offset, length = self._byte_ranges[level, row, column]
        self._temporary_file.seek(offset)
        return self._temporary_file.read(length)

    def has_tile(self, level: int, row: int, column: int) -> bool:
        """Return whether the tile was added or, after :meth:`write`, covers a tile that was added."""
        return (level, row, column) in self._byte_ranges

    def read_tile(self, level: int, row: int, column: int) -> NDArray[Any]:
        compressed = self._read_compressed_tile(level, row, column)
        content = imagecodecs.deflate_decode(compressed, out=self._fill_tile.nbytes)
        return np.frombuffer(content, self._fill_tile.dtype).reshape(TILE_SIZE, TILE_SIZE)

    def _read_region(self, level: int, rows: Sequence[int], columns: Sequence[int]) -> NDArray[Any]:
        return np.block([[self.read_tile(level, row, column) for column in columns] for row in rows])

    def _get_tile_ranges(self, level: int) -> tuple[range, range]:
        height, width = self._level_shapes[level]
        return range(math.ceil(height / TILE_SIZE)), range(math.ceil(width / TILE_SIZE))

    def _downsample_level(self, source_level: int) -> None:
        positions = {(row // 2, column // 2) for level, row, column in self._byte_ranges if level == source_level}
        for row, column in sorted(positions):
            region = self._read_region(source_level, (2 * row, 2 * row + 1), (2 * column, 2 * column + 1))
            self.add_tile(row, column, region[::2, ::2], source_level + 1)

    def write(self, path: Path, spacing: Sequence[float] | None) -> NDArray[Any]:
        """Write the file, and return its smallest level. ``spacing`` is a pixel's height and width in millimetres."""
        last_level = len(self._level_shapes) - 1
        for level in range(last_level):
            self._downsample_level(level)
        metadata: dict[str, Any] = {"axes": "YX"}
        for axis, millimetres in zip("YX", spacing or (), strict=False):
            metadata[f"PhysicalSize{axis}"] = _MICROMETRES_PER_MILLIMETRE * millimetres

        with open_atomic(path) as file, tifffile.TiffWriter(file, bigtiff=True, ome=True) as tiff:
            for level, shape in enumerate(self._level_shapes):
                positions = product(*self._get_tile_ranges(level))
                tiles = (self._read_compressed_tile(level, row, column) for row, column in positions)
                options: dict[str, Any] = {"tile": (TILE_SIZE, TILE_SIZE), "compression": "zlib"}
                if level == 0:
                    options |= {"subifds": last_level, "metadata": metadata}
                else:
                    options |= {"subfiletype": tifffile.FILETYPE.REDUCEDIMAGE, "metadata": None}
                tiff.write(tiles, shape=shape, dtype=self._fill_tile.dtype, **options)

        height, width = self._level_shapes[last_level]
        return self._read_region(last_level, *self._get_tile_ranges(last_level))[:height, :width]
