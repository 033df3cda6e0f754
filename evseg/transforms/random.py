"""The call signature of batched augmentations, and their random sampling."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

Augmentation = Callable[[Tensor, torch.Generator], Tensor]
"""Maps ``(batch, channel, *spatial)`` images to the same shape, drawing only from the given CPU generator."""


def sample_uniform(generator: torch.Generator, *shape: int) -> Tensor:
    """Sample a tensor of the given shape from the uniform distribution on [-1, 1)."""
    return torch.rand(shape, generator=generator) * 2 - 1
