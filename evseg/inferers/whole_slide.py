"""Block-wise inference on a whole slide, in memory that does not depend on the slide's size."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, max_pool2d

from evseg.inferers.sliding_window import ZOOM_STEPS
from evseg.io.scan import Scan
from evseg.io.slides import Box, Slide, has_tissue
from evseg.networks.encoder_unet import STRIDE
from evseg.transforms.instances import SeparateInstances
from evseg.transforms.postprocessing import Maps, Postprocessor, check_core_probability, get_class_indices
from evseg.transforms.preprocessing import Preprocess
from evseg.utils.errors import UserError
from evseg.utils.logging import create_progress_bar

TILE_SIZE = 512
"""The side of the tiles in which full-resolution maps are computed and stored."""

THUMBNAIL_DOWNSAMPLE = 16
"""Tissue is detected at this downsample factor."""

_HALO_SIZE = 128
"""The context around a block, in the network's pixels."""

_MAX_BLOCK_SIZE = 6144
"""In full-resolution pixels."""

_SAMPLE_GRID_SIZE = 16
_MAX_SAMPLE_PATCH_SIZE = 128

_OOD_CROP_SIZE = 256
"""The minimum side, in the network's pixels, of the crop that gives a block's out-of-distribution score."""

_TEXTURE_CELL_SIZE = 8
"""Pixels are averaged over cells of this side, so that sensor noise does not count as texture."""


class Tile(NamedTuple):
    """Full-resolution maps, and their position in the grid of tiles."""

    row: int
    column: int
    maps: Maps


@dataclass(frozen=True)
class BlockPrediction:
    """
    Attributes:
        maps: of the block and its halo, at the network's resolution.
        origin: the ``(x, y)`` of their top left corner, in the network's pixels.
        tiles: the block's maps at full resolution, computed lazily.
    """

    maps: Maps
    origin: NDArray[np.float64]
    tiles: Iterator[Tile]


@dataclass(frozen=True)
class Block:
    """
    Attributes:
        box: in full-resolution pixels.
        thumbnail: ``(row, column, 3)``, downsampled by :data:`THUMBNAIL_DOWNSAMPLE`.
        prediction: None if the block is bare glass.
    """

    box: Box
    thumbnail: NDArray[np.uint8]
    prediction: BlockPrediction | None


def _crop_tissue_region(image: Tensor) -> Tensor:
    """Return the grid cell of a ``(channel, height, width)`` image that has texture in the largest area.

    Brightness would not do: the background of a fluorescence slide is dark, and a pen mark is darker than tissue.
    """
    row_count = max(1, image.shape[1] // _OOD_CROP_SIZE)
    column_count = max(1, image.shape[2] // _OOD_CROP_SIZE)
    cells = avg_pool2d(image, _TEXTURE_CELL_SIZE, ceil_mode=True)
    contrast = (max_pool2d(cells, 3, 1, 1) + max_pool2d(-cells, 3, 1, 1)).amax(0, keepdim=True)
    texture = adaptive_avg_pool2d(contrast.minimum(contrast.mean()), (row_count, column_count))
    row, column = divmod(int(texture.argmax()), column_count)
    return image.tensor_split(row_count, 1)[row].tensor_split(column_count, 2)[column]


class SlidePrediction:
    """An iterable of a slide's blocks, in row-major order. Each block is inferred when the iteration reaches it.

    :meth:`WholeSlideInferer.__call__` describes the arguments.

    Attributes:
        slide: the open file.
        spacing: a pixel's height and width in millimetres, if known.
        downsample: full-resolution pixels per network pixel, as ``(x, y)``.
        has_novelty: whether the maps include ``novelty``.
        has_instances: whether the maps of the blocks include ``instances``.
    """

    def __init__(
        self,
        path: Path,
        *,
        block: int,
        predict: Callable[[Tensor], Tensor],
        preprocess: Preprocess,
        postprocessor: Postprocessor,
        separate: SeparateInstances | None,
    ) -> None:
        if preprocess.plan.image_size:
            raise UserError(
                f"{path}: is a whole slide, but the model resizes every image to plan::image_size="
                f"{preprocess.plan.image_size}. Train a model for slides with --pixel_size or --plan::image_size null."
            )
        self.slide = Slide(path)
        self._path = path
        self._predict = predict
        self._preprocess = preprocess
        self._postprocessor = postprocessor
        self._separate = separate
        self.has_novelty = postprocessor.novelty_channel is not None
        self.has_instances = separate is not None

        placeholder = Scan(np.zeros((self.slide.channel_count, 1, 1), np.uint8), spacing=self.slide.spacing)
        preprocess(placeholder, path)  # raises if the model does not accept the slide's channels
        self.spacing = preprocess.get_spacing(placeholder)
        if self.spacing is None and preprocess.plan.spacing:
            raise UserError(f"{path}: has no pixel size in its metadata. Specify it in micrometres with --pixel_size.")
        self._slide_size = np.array(self.slide.size)
        self._network_size = np.maximum((self._slide_size * preprocess.get_zoom(placeholder)[::-1]).round(), 1)
        self.downsample = self._slide_size / self._network_size
        tiles_per_block = block * self.downsample.min() // TILE_SIZE
        self._block_size = int(np.clip(tiles_per_block * TILE_SIZE, TILE_SIZE, _MAX_BLOCK_SIZE))
        has_image_statistics = {"mri", "minmax"} & set(preprocess.plan.get_normalizations())
        self._normalization_sample = self._read_sample() if has_image_statistics else None

    def _read_sample(self) -> Scan:
        """Return evenly spaced patches at the network's resolution, so that all blocks share one normalization."""
        cell_size = self._slide_size / _SAMPLE_GRID_SIZE
        size = np.clip(cell_size / self.downsample, 1, _MAX_SAMPLE_PATCH_SIZE).round().astype(int)
        extent = np.minimum(size * self.downsample, cell_size)
        cells = product(range(_SAMPLE_GRID_SIZE), repeat=2)
        origins = [cell_size * cell + (cell_size - extent) / 2 for cell in cells]
        patches = [self.slide.read_scan((*origin, *origin + extent), tuple(size)).pixels for origin in origins]
        return Scan(np.concatenate(patches, 1))

    def __iter__(self) -> Iterator[Block]:
        width, height = self.slide.size
        corners = list(product(range(0, height, self._block_size), range(0, width, self._block_size)))
        for top, left in create_progress_bar(corners, "Slide"):
            box = (left, top, min(left + self._block_size, width), min(top + self._block_size, height))
            thumbnail = self._read_thumbnail(box)
            yield Block(box, thumbnail, self._infer_block(box) if has_tissue(thumbnail) else None)

    def _read_thumbnail(self, box: Box) -> NDArray[np.uint8]:
        left, top, right, bottom = box
        width = math.ceil((right - left) / THUMBNAIL_DOWNSAMPLE)
        height = math.ceil((bottom - top) / THUMBNAIL_DOWNSAMPLE)
        return self.slide.read_region(box, (width, height))

    def _infer_block(self, box: Box) -> BlockPrediction:
        # This alignment gives every block the pooling grid of the whole slide, at every zoom.
        alignment = ZOOM_STEPS * STRIDE
        origin = np.maximum((box[:2] / self.downsample - _HALO_SIZE) // alignment * alignment, 0)
        end = np.minimum(np.ceil((box[2:] / self.downsample + _HALO_SIZE) / STRIDE) * STRIDE, self._network_size)
        width, height = (end - origin).astype(int).tolist()
        left, top = origin * self.downsample
        right, bottom = end * self.downsample
        scan = self.slide.read_scan((left, top, right, bottom), (width, height))
        image = self._preprocess(scan, self._path, size=(height, width), sample=self._normalization_sample)
        logits = self._predict(image[None]).cpu()

        maps = self._postprocessor.compute_maps(logits, tile=True)
        ood_score = self._postprocessor.compute_ood_score(_crop_tissue_region(image))
        maps = replace(maps, instances=self._separate_instances(maps), strangeness=ood_score)
        return BlockPrediction(maps, origin, self._compute_tiles(box, logits, origin))

    def _separate_instances(self, maps: Maps) -> NDArray[np.int32] | None:
        if self._separate is None:
            return None
        core_probability: Any = maps.core_probability
        check_core_probability(core_probability)
        classes = get_class_indices(maps.seg, self._preprocess.plan.class_values)
        return self._separate(classes, core_probability, 1.0)

    def _compute_tiles(self, box: Box, logits: Tensor, origin: NDArray[np.float64]) -> Iterator[Tile]:
        """Upsample a block's logits to full resolution, one tile at a time, and yield the maps of each tile."""
        channels = [Image.fromarray(channel) for channel in logits[0].contiguous().numpy()]
        block_left, block_top, block_right, block_bottom = map(int, box)
        for top, left in product(range(block_top, block_bottom, TILE_SIZE), range(block_left, block_right, TILE_SIZE)):
            corners = np.array([(left, top), np.minimum((left + TILE_SIZE, top + TILE_SIZE), self._slide_size)])
            size = tuple(corners[1] - corners[0])
            source_box = tuple(np.minimum(corners / self.downsample - origin, channels[0].size).flat)
            upsampled = np.array([channel.resize(size, Image.Resampling.BILINEAR, source_box) for channel in channels])
            maps = self._postprocessor.compute_maps(torch.from_numpy(upsampled)[None], tile=True, estimate_dice=False)
            yield Tile(top // TILE_SIZE, left // TILE_SIZE, maps)


class WholeSlideInferer:
    """Splits a slide into overlapping blocks at the network's resolution, and skips the blocks without tissue.

    Args:
        block: the maximum side of a block, in the network's pixels. A block covers at least one tile.
    """

    def __init__(self, *, block: int = 1120) -> None:
        if not block > 0:
            raise UserError(f"slides::block must be a positive number of pixels; got {block}.")
        self.block = block

    def __call__(
        self,
        path: Path,
        *,
        predict: Callable[[Tensor], Tensor],
        preprocess: Preprocess,
        postprocessor: Postprocessor,
        separate: SeparateInstances | None = None,
    ) -> SlidePrediction:
        """Open a slide, and return its lazily inferred blocks.

        Args:
            path: the slide's file.
            predict: returns the logits of a preprocessed ``(1, channel, height, width)`` image.
            preprocess: applied to each block.
            postprocessor: computes the maps.
            separate: separates the instances of each block.
        """
        return SlidePrediction(
            path,
            block=self.block,
            predict=predict,
            preprocess=preprocess,
            postprocessor=postprocessor,
            separate=separate,
        )
