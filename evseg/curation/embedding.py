"""Fixed-size descriptions of an image of any size: the network's embedding, and a thumbnail."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize

from evseg.inferers.sliding_window import FlipSlidingWindowInferer
from evseg.networks.features import find_encoder_stages, hook_layers
from evseg.plan import Plan

_EMBEDDING_SIZE = 128
_EMBEDDED_STAGE_COUNT = 2
_THUMBNAIL_SHAPES = {2: (16, 16), 3: (6, 6, 6)}
_MIN_THUMBNAIL_STD = 1e-3


def compute_thumbnails(images: Tensor) -> Tensor:
    """Return ``(batch, cell)`` for ``(batch, channel, *spatial)``, independent of size, brightness and contrast."""
    shape = _THUMBNAIL_SHAPES[images.ndim - 2]
    gray = images.float().mean(1, keepdim=True)
    mode = "bilinear" if len(shape) == 2 else "area"
    cells = interpolate(gray, shape, mode=mode, antialias=len(shape) == 2).flatten(1)
    std, mean = torch.std_mean(cells, 1, keepdim=True)
    return (cells - mean) / std.clamp_min(_MIN_THUMBNAIL_STD)


@cache
def _create_projection(feature_count: int) -> Tensor:
    """A random projection approximately preserves the ratios of distances."""
    return torch.randn(feature_count, _EMBEDDING_SIZE, generator=torch.Generator().manual_seed(0))


class EmbeddingRecorder:
    """Averages the deepest encoder stages over the positions, windows and flips of the prediction's forward passes."""

    def __init__(self, network: nn.Module, inferer: Callable[..., Tensor], plan: Plan) -> None:
        self.network = network
        example = torch.zeros(1, plan.channels, *plan.patch, device=next(network.parameters()).device)
        if isinstance(inferer, FlipSlidingWindowInferer):
            inferer.count_channels(network, example)  # its forward pass would be recorded as part of the first image
        stage_names = list(find_encoder_stages(network, example))[-_EMBEDDED_STAGE_COUNT:]
        self._features: dict[str, list[Tensor]] = {name: [] for name in stage_names}

    def _add_features(self, name: str, output: Tensor) -> None:
        self._features[name].append(output.flatten(2).float().mean(2))

    @contextmanager
    def record_features(self) -> Iterator[None]:
        """The block must predict one batch. A batch of several images must be predicted without windows."""
        self._features = {name: [] for name in self._features}
        with hook_layers(self.network, self._features, self._add_features):
            yield

    def compute_embeddings(self, thumbnails: Tensor) -> Tensor:
        """Return ``(batch, feature)`` of the recorded batch. ``thumbnails`` replace stages that cannot be hooked."""
        batch_size = len(thumbnails)
        stages = [torch.cat(views).unflatten(0, (-1, batch_size)).mean(0) for views in self._features.values()]
        features = torch.cat([normalize(stage).cpu() for stage in stages or [thumbnails]], 1)
        return features @ _create_projection(features.shape[1])
