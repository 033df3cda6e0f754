"""The report's layers of a whole slide, as a pyramid of tiles for the blocks that were analysed."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from evseg.dirichlet import NOVELTY_THRESHOLD
from evseg.export.layers import render_map_layers, write_layers
from evseg.export.ome_tiff import PyramidWriter, compute_level_shapes
from evseg.export.regions import MAX_LABELED_PIXELS, find_regions
from evseg.inferers.whole_slide import TILE_SIZE
from evseg.io.slides import Slide
from evseg.plan import Plan

_MAP_NAMES = ("seg", "uncertainty", "review", "novelty", "analysed")
_CACHED_TILE_COUNT = 64


class TileWriter:
    """Writes every level that is larger than the overview. Level ``n`` has one pixel for ``2**n`` of the slide.

    Args:
        slide: provides the image at level 0. The other levels are reduced from it, depth first, in bounded memory.
        pyramids: the maps by name, after :meth:`PyramidWriter.write`. Float maps range over their integer dtype.
        overview: provides the image between the analysed blocks.
        plan: provides the classes.
    """

    def __init__(self, slide: Slide, pyramids: Mapping[str, PyramidWriter], overview: Image.Image, plan: Plan) -> None:
        self._slide = slide
        self._overview = overview
        self._plan = plan
        self._level_shapes = compute_level_shapes(*slide.size[::-1])
        self._has_tile = pyramids["seg"].has_tile
        self._tile_readers = {
            name: lru_cache(_CACHED_TILE_COUNT)(pyramids[name].read_tile) for name in _MAP_NAMES if name in pyramids
        }
        self._bitmasks = [
            np.zeros(np.ceil(np.divide(shape, TILE_SIZE)).astype(int), int) for shape in self._level_shapes
        ]
        grid_shape = self._bitmasks[0].shape
        self._is_analysed = np.reshape(
            [self._has_tile(0, *position) for position in np.ndindex(grid_shape)], grid_shape
        )

    def _read_map(self, name: str, level: int, rows: range, columns: range) -> NDArray[Any]:
        """Return the pixels in ``rows`` and ``columns``, as ``(1, row, column)``."""

        def split_by_tile(pixels: range) -> list[tuple[int, slice]]:
            indices = range(pixels.start // TILE_SIZE, math.ceil(pixels.stop / TILE_SIZE))
            return [(i, slice(max(pixels.start - i * TILE_SIZE, 0), pixels.stop - i * TILE_SIZE)) for i in indices]

        read_tile = self._tile_readers[name]
        parts = [
            [read_tile(level, row, column)[row_slice, column_slice] for column, column_slice in split_by_tile(columns)]
            for row, row_slice in split_by_tile(rows)
        ]
        return np.block(parts)[None]

    def _read_regions(self, level: int, rows: range, columns: range) -> dict[str, NDArray[np.bool_]]:
        review = self._read_map("review", level, rows, columns) > 0
        if "novelty" not in self._tile_readers:
            return {"review": review, "novel": np.zeros_like(review)}
        novelty = self._read_map("novelty", level, rows, columns)
        return {
            "review": review,
            "novel": review & (novelty >= math.ceil(NOVELTY_THRESHOLD * np.iinfo(novelty.dtype).max)),
        }

    def _render_maps(self, level: int, box: tuple[int, int, int, int]) -> dict[str, Image.Image]:
        """A margin of one pixel finds the boundaries that lie on the tile's edge."""
        left, top, right, bottom = box
        height, width = self._level_shapes[level]
        rows = range(max(top - 1, 0), min(bottom + 1, height))
        columns = range(max(left - 1, 0), min(right + 1, width))
        maps: dict[str, NDArray[Any]] = {**self._read_regions(level, rows, columns)}
        maps["seg"] = self._read_map("seg", level, rows, columns)
        uncertainty = self._read_map("uncertainty", level, rows, columns)
        if "analysed" in self._tile_readers:  # the overview hatches the other blocks
            uncertainty = uncertainty * self._read_map("analysed", level, rows, columns)
        # The report marks the blocks that were not analysed, so their fill value is not shown as an uncertainty.
        is_analysed = self._is_analysed[
            np.ix_(*((np.array(pixels) << level) // TILE_SIZE for pixels in (rows, columns)))
        ]
        maps["uncertainty"] = uncertainty * is_analysed / np.float32(np.iinfo(uncertainty.dtype).max)
        # Replicating the slide's edge gives all tiles the same margin, and so the same phase of the hatching.
        padding = ((0, 0), (int(top == 0), 0), (int(left == 0), 0))
        layers = render_map_layers({name: np.pad(array, padding, "edge") for name, array in maps.items()}, self._plan)
        return {name: layer.crop((1, 1, 1 + right - left, 1 + bottom - top)) for name, layer in layers.items()}

    def _write_subtree(self, case_directory: Path, level: int, row: int, column: int) -> Image.Image:
        """Write a tile and the tiles below it, and return its image."""
        height, width = self._level_shapes[level]
        left, top = column * TILE_SIZE, row * TILE_SIZE
        right, bottom = min(left + TILE_SIZE, width), min(top + TILE_SIZE, height)
        box, size = (left, top, right, bottom), (right - left, bottom - top)
        if level == 0:
            image = Image.fromarray(self._slide.read_region(box, size))
        else:
            scale = np.divide(self._overview.size, (width, height))
            overview_box = np.minimum(np.reshape(box, (2, 2)) * scale, self._overview.size)
            image = self._overview.resize(size, Image.Resampling.BILINEAR, tuple(overview_box.flat))
            for row_offset, column_offset in product(range(2), repeat=2):
                child = (level - 1, 2 * row + row_offset, 2 * column + column_offset)
                if self._has_tile(*child):
                    child_image = self._write_subtree(case_directory, *child).reduce(2)
                    image.paste(child_image, (column_offset * TILE_SIZE // 2, row_offset * TILE_SIZE // 2))
        layers = {"image": image, **self._render_maps(level, box)}
        self._bitmasks[level][row, column] = write_layers(layers, case_directory, f"level{level}_{row}_{column}")
        return image

    def _find_regions(self) -> dict[str, Any]:
        level = next(index for index, shape in enumerate(self._level_shapes) if math.prod(shape) <= MAX_LABELED_PIXELS)
        height, width = self._level_shapes[level]
        return find_regions(**self._read_regions(level, range(height), range(width)), downsample=2**level)

    def write(self, case_directory: Path) -> dict[str, Any]:
        """Write the tiles, and return the entries of the case's layer index that replace those of the overview."""
        bitmasks = self._bitmasks[:-1]
        top_level = len(bitmasks) - 1
        for row, column in np.ndindex(*bitmasks[-1].shape) if bitmasks else ():
            if self._has_tile(top_level, row, column):
                self._write_subtree(case_directory, top_level, row, column)
        return {
            "shape": [1, *self._level_shapes[0]],
            "stride": 2 ** len(bitmasks),
            "tile_size": TILE_SIZE,
            "tile_bitmasks": [level.tolist() for level in bitmasks],
            **self._find_regions(),
        }
