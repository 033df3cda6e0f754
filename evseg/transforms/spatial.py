"""Batched spatial augmentations. Each applies its whole transformation in one resampling step."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate

from evseg.transforms.random import sample_uniform

_CONTROL_POINTS_PER_AXIS = 5
_MAX_ROTATED_ASPECT_RATIO = 2
_MAX_GRID_CHUNKS = 8


@dataclass(frozen=True, kw_only=True)
class RandAffineElasticGrid:
    """Generates sampling grids for 2D or 3D patches, with random rotation, scaling, flips and elastic deformation.

    Args:
        degrees: the maximum rotation in each plane. A plane with a patch aspect ratio above 2 is not rotated.
        zoom: the maximum isotropic scale factor.
        stretch: the maximum additional scale factor of each axis.
        elastic: the standard deviation of the displacement field, as a fraction of the patch size.
        flips: whether each axis is flipped with probability 0.5.
    """

    degrees: float = 180.0
    zoom: float = 1.25
    stretch: float = 1.1
    elastic: float = 0.02
    flips: bool = True

    def sample_matrices(self, count: int, patch: Sequence[int], generator: torch.Generator) -> Tensor:
        """Return ``(count, dims, dims)`` linear maps from offsets in a patch to offsets in its image."""
        dims = len(patch)
        isotropic_scale = self.zoom ** sample_uniform(generator, count, 1)
        scale = isotropic_scale * self.stretch ** sample_uniform(generator, count, dims)
        if self.flips:
            scale = scale * torch.where(sample_uniform(generator, count, dims) < 0, -1, 1)
        matrices = scale.diag_embed()
        for first_axis, second_axis in combinations(range(dims), 2):
            short_side, long_side = sorted((patch[first_axis], patch[second_axis]))
            if long_side <= _MAX_ROTATED_ASPECT_RATIO * short_side:
                angles = torch.zeros(count, dims, dims)
                angles[:, first_axis, second_axis] = math.radians(self.degrees) * sample_uniform(generator, count)
                matrices = torch.linalg.matrix_exp(angles - angles.mT) @ matrices
        return matrices

    def sample_grids(
        self,
        shapes: Tensor,
        patch: Sequence[int],
        sample_centers: Callable[[], Tensor],
        generator: torch.Generator,
        device: torch.device | str,
    ) -> Tensor:
        """Return ``(count, *patch, dims)`` grids for :func:`sample_patch`.

        Args:
            shapes: ``(count, dims)``, the spatial shape of each image.
            patch: the patch size in pixels.
            sample_centers: returns the ``(count, dims)`` patch centers in normalized coordinates, [-1, 1]. It is a
                callback because it draws from ``generator`` between the matrices and the displacements.
            generator: a CPU generator.
            device: the device of the result.
        """
        count = len(shapes)
        dims = len(patch)
        matrices = self.sample_matrices(count, patch, generator) * torch.tensor(patch) / shapes[:, :, None]
        centers = sample_centers()
        control_shape = [_CONTROL_POINTS_PER_AXIS] * dims
        control_offsets = 2 * self.elastic * torch.randn(count, dims, *control_shape, generator=generator)
        control_offsets = torch.einsum("bij,bj...->bi...", matrices, control_offsets)

        # grid_sample expects coordinates in reverse axis order.
        theta = torch.cat([matrices.flip(1, 2), centers.flip(1)[:, :, None]], 2).to(device, non_blocking=True)
        control_offsets = control_offsets.flip(1).to(device, non_blocking=True)
        mode = "bicubic" if dims == 2 else "trilinear"
        displacement = interpolate(control_offsets, tuple(patch), mode=mode, align_corners=True)
        return affine_grid(theta, [count, 1, *patch], align_corners=False) + displacement.movedim(1, -1)


def sample_patch(image: Tensor, grid: Tensor, mode: str) -> Tensor:
    """Resample a ``(channel, *spatial)`` image at a ``(1, *patch, dims)`` grid; returns ``(1, channel, *patch)``."""
    # On the CPU, grid_sample parallelizes only over the batch axis, so the grid is split into a batch of chunks.
    chunk_count = math.gcd(grid.shape[1], _MAX_GRID_CHUNKS)
    grid = grid.reshape(chunk_count, -1, *grid.shape[2:])
    chunks = grid_sample(image.expand(chunk_count, *image.shape), grid, mode, "reflection", align_corners=False)
    return chunks.transpose(0, 1).flatten(1, 2)[None]


@dataclass(frozen=True, kw_only=True)
class RandBatchAffine:
    """Applies a random affine transformation to each image of a ``(batch, channel, height, width)`` tensor.

    Args:
        shift: the maximum translation. It is an integer number of pixels, so that translation alone does not blur.
        mirror: whether to flip horizontally with probability 0.5.
        degrees: the maximum rotation.
        zoom: the maximum scale factor.
        prob: the fraction of the batch that is rotated and scaled. These are the first images, so shuffle the batch.
    """

    shift: int = 2
    mirror: bool = False
    degrees: float = 0.0
    zoom: float = 1.0
    prob: float = 1.0

    def __call__(self, images: Tensor, generator: torch.Generator) -> Tensor:
        count, _, height, width = images.shape
        sampler = RandAffineElasticGrid(degrees=self.degrees, zoom=self.zoom, stretch=self.zoom**0.5, flips=False)
        matrices = sampler.sample_matrices(count, (height, width), generator)
        matrices[round(self.prob * count) :] = torch.eye(2)
        if self.mirror:
            matrices[:, 0] *= 2 * torch.randint(2, (count, 1), generator=generator) - 1
        shifts = torch.randint(-self.shift, self.shift + 1, (count, 2, 1), generator=generator)
        theta = torch.cat([matrices, 2 * shifts / torch.tensor([[width], [height]])], 2)
        grid = affine_grid(theta.to(images.device, non_blocking=True), list(images.shape), align_corners=False)
        return grid_sample(images, grid, "bilinear", "reflection", align_corners=False)


@dataclass(frozen=True, kw_only=True)
class RandCutout:
    """Sets a random square of each normalized 2D image to zero (Cutout; DeVries and Taylor, 2017).

    Args:
        size: the side of the square, as a fraction of the image's side.
    """

    size: float = 0.4

    def __call__(self, images: Tensor, generator: torch.Generator) -> Tensor:
        count, _, height, width = images.shape
        centers = sample_uniform(generator, 2, count, 1, 1, 1).to(images.device, non_blocking=True)
        row_distance = (torch.linspace(-1, 1, height, device=images.device)[:, None] - centers[0]).abs()
        column_distance = (torch.linspace(-1, 1, width, device=images.device) - centers[1]).abs()
        return images * (torch.maximum(row_distance, column_distance) > self.size)
