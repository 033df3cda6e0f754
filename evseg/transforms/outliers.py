"""Synthetic out-of-distribution images, on which a classifier is trained to output zero evidence."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from evseg.transforms.random import sample_uniform

_AMPLITUDE_RATIO = 30
"""The ratio of the largest to the smallest amplitude of the coordinate field."""


def scramble_images(images: Tensor, generator: torch.Generator) -> Tensor:
    """Resample ``(batch, channel, height, width)`` images at random coordinates, preserving colors but not shapes.

    The resolution and amplitude of the coordinate field are random, so the results range from constant to noise.
    """
    count = len(images)
    size = images.shape[2:]
    resolution_exponent = float(torch.rand((), generator=generator)) ** 2
    control_size = round(2 * (max(size) / 2) ** resolution_exponent)
    amplitude = _AMPLITUDE_RATIO ** -torch.rand(count, 1, 1, 1, generator=generator).square()
    offsets = amplitude * sample_uniform(generator, count, 2, control_size, control_size)
    control_points = offsets + sample_uniform(generator, count, 2, 1, 1) / 2
    grid = interpolate(control_points.to(images.device, non_blocking=True), size, mode="bicubic", align_corners=True)
    return grid_sample(images, grid.movedim(1, -1), "bilinear", "reflection", align_corners=False)
