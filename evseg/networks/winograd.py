"""Winograd's F(4 x 4, 3 x 3) convolution (Lavin and Gray, CVPR 2016), which needs a quarter of the multiplications.

In float32, oneDNN's direct convolution already runs at the CPU's peak rate, so only fewer operations can be faster.
Transformed tensors have the shape ``(36, tiles, channels)``, and transformed kernels ``(36, inputs, outputs)``.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

_TILE_SIZE = 4
_INPUT_TILE_SIZE = 6
_TILES_PER_CHUNK = 256
"""The transformed tiles of a chunk of images stay in the CPU's cache."""
_MIN_CHANNELS = 64
_MIN_TILE_COUNT = 64
_MAX_PADDED_AREA_RATIO = 1.5
"""Outside these limits, the transforms cost more than the multiplications that are saved."""


def _create_2d_transform(*rows: tuple[float, ...]) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float32)
    return torch.kron(matrix, matrix)


_INPUT_TRANSFORM = _create_2d_transform(
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_KERNEL_TRANSFORM = _create_2d_transform(
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
_OUTPUT_TRANSFORM = _create_2d_transform(
    (1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1)
)
_BIAS_INDEX = _INPUT_TILE_SIZE + 1
"""The column of the output transform that is all ones."""


def _get_tile_grid(images: Tensor) -> tuple[int, int]:
    return -(-images.shape[2] // _TILE_SIZE), -(-images.shape[3] // _TILE_SIZE)


def _get_chunk_size(images: Tensor) -> int:
    row_count, column_count = _get_tile_grid(images)
    return max(1, _TILES_PER_CHUNK // (row_count * column_count))


def _transform_tiles(images: Tensor, transform: Tensor, margin: int) -> Tensor:
    """Apply ``transform`` to each tile of ``images``, extended by ``margin`` pixels on every side."""
    _, channel_count, height, width = images.shape
    pixels = images.permute(0, 2, 3, 1)
    padding = (0, 0, margin, margin + -width % _TILE_SIZE, margin, margin + -height % _TILE_SIZE)
    size = _TILE_SIZE + 2 * margin
    tiles = (pad(pixels, padding) if any(padding) else pixels).unfold(1, size, _TILE_SIZE).unfold(2, size, _TILE_SIZE)
    return (transform @ tiles.permute(4, 5, 0, 1, 2, 3).reshape(size**2, -1)).unflatten(1, (-1, channel_count))


def _restore_tiles(products: Tensor, transform: Tensor, size: int, images: Tensor) -> Tensor:
    """Return the tiles ``(batch, row, size, column, size, channels)`` on the tile grid of ``images``."""
    tiles = (transform @ products.flatten(1)).view(size, size, len(images), *_get_tile_grid(images), -1)
    return tiles.permute(2, 3, 0, 4, 1, 5)


def _sum_overlapping_tiles(tiles: Tensor) -> Tensor:
    """Return the pixels ``(batch, height, width, channels)`` of input tiles, which overlap by 2 pixels."""
    batch_size, row_count, _, column_count, _, channel_count = tiles.shape
    total = tiles.new_zeros(batch_size, row_count + 1, _TILE_SIZE, column_count + 1, _TILE_SIZE, channel_count)
    for row, rows in enumerate(tiles.split(_TILE_SIZE, 2)):
        for column, part in enumerate(rows.split(_TILE_SIZE, 4)):
            total[:, row : row + row_count, : part.shape[2], column : column + column_count, : part.shape[4]].add_(part)
    return total.flatten(3, 4).flatten(1, 2)


def transform_kernels(weight: Tensor) -> Tensor:
    kernels = weight.permute(2, 3, 1, 0)
    return (_KERNEL_TRANSFORM @ kernels.reshape(9, -1)).unflatten(1, kernels.shape[2:])


def convolve_images(
    images: Tensor, kernels: Tensor, bias: Tensor | None = None, saved_inputs: list[Tensor] | None = None
) -> Tensor:
    """Convolve with transformed ``kernels``. Each chunk's transformed input is appended to ``saved_inputs``."""
    outputs = []
    for chunk in images.split(_get_chunk_size(images)):
        inputs = _transform_tiles(chunk, _INPUT_TRANSFORM, 1)
        if saved_inputs is not None:
            saved_inputs.append(inputs)
        products = torch.bmm(inputs, kernels)
        if bias is not None:
            products[_BIAS_INDEX] += bias
        pixels = _restore_tiles(products, _OUTPUT_TRANSFORM, _TILE_SIZE, chunk).flatten(3, 4).flatten(1, 2)
        outputs.append(pixels[:, : images.shape[2], : images.shape[3]])
    return torch.cat(outputs).permute(0, 3, 1, 2)


class _WinogradFunction(torch.autograd.Function):
    """Its backward pass applies the transposed transforms. Autograd's gradient of ``unfold`` is far slower."""

    @staticmethod
    def forward(context: Any, images: Tensor, kernels: Tensor) -> Tensor:
        saved_inputs: list[Tensor] = []
        output = convolve_images(images, kernels, saved_inputs=saved_inputs)
        context.save_for_backward(kernels, *saved_inputs)
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        kernels, *saved_inputs = context.saved_tensors
        height, width = gradient.shape[2:]
        kernel_gradient = torch.zeros_like(kernels)
        image_gradients = []
        for inputs, chunk in zip(saved_inputs, gradient.split(_get_chunk_size(gradient)), strict=True):
            products = _transform_tiles(chunk, _OUTPUT_TRANSFORM.T, 0)
            kernel_gradient.baddbmm_(inputs.mT, products)
            tiles = _restore_tiles(torch.bmm(products, kernels.mT), _INPUT_TRANSFORM.T, _INPUT_TILE_SIZE, chunk)
            image_gradients.append(_sum_overlapping_tiles(tiles)[:, 1 : height + 1, 1 : width + 1])
        return torch.cat(image_gradients).permute(0, 3, 1, 2), kernel_gradient


class TrainableWinogradConv2d(nn.Conv2d):
    """A 3 x 3 convolution without a bias that trains with Winograd's algorithm where that is faster: CPU, float32."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1, bias=False)

    @torch.jit.unused
    def _is_winograd_faster(self, x: Tensor) -> bool:
        if not x.is_cpu or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
            return False
        row_count, column_count = _get_tile_grid(x)
        return (
            self.in_channels >= _MIN_CHANNELS
            and len(x) * row_count * column_count >= _MIN_TILE_COUNT
            and row_count * column_count * _TILE_SIZE**2 <= _MAX_PADDED_AREA_RATIO * x.shape[2] * x.shape[3]
        )

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch with this exact condition)
            if self.training and self._is_winograd_faster(x):
                return _WinogradFunction.apply(x, transform_kernels(self.weight))
        return self._conv_forward(x, self.weight, None)
