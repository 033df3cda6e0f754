"""Novelty from feature density, computed in the same forward pass as the logits.

Each detector gives a raw score, which is normalized to -1 at the median and 0 at the 99th percentile of held-out
cases. The odds of novelty are the sum over the detectors of ``exp(SLOPE * (normalized score - offset))``.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from evseg.calibration.descriptors import (
    Descriptors,
    compute_weighted_median,
    crop_to_shape,
    remove_small_peaks,
    run_with_descriptors,
)

SLOPE = 16.0
OFFSETS = {
    "local": 0.15,
    "texture": 0.15,
    "spectrum": 0.15,
    "darkness": -0.05,
    "global": 0.9,
    "image": -0.1,
}
"""The normalized score at which each kind of detector halves the evidence.

* ``local``: features minus the image's median. A change of stain or scanner cancels.
* ``texture``: the same for the image's second differences, which a shallow 3D network does not represent.
* ``spectrum``: the same at three scales, for brightness and colour. It is fitted to tissue alone.
* ``darkness``: the brightest channel below the image's median. Folded tissue absorbs more light of every colour.
* ``global``: the median distance of the features themselves. Its offset tolerates another site, but no other subject.
* ``image``: a classifier's globally pooled features, and its input's spectrum.
"""

_MIN_SQUARED_DISTANCE = 1e-9
_MAX_LOG_ODDS = 30.0


@dataclass(frozen=True)
class Detector:
    """
    Attributes:
        kind: a key of :data:`OFFSETS`.
        layer: the submodule or the input statistic whose features are scored; None for the mean intensity.
        mean: ``(channel, 1)``, of the Gaussian.
        whitening: ``(channel, channel)``, the inverse of its covariance's Cholesky factor.
        midpoint: the raw score at which the odds of novelty are 1.
        slope: of the log odds in the raw score.
    """

    kind: str
    layer: str | None = None
    mean: Tensor | None = None
    whitening: Tensor | None = None
    midpoint: float = 0.0
    slope: float = 1.0

    def select_values(self, descriptors: Descriptors) -> Tensor:
        """Return the ``(batch, channel, *grid)`` values that this detector scores."""
        values = descriptors.intensity if self.layer is None else descriptors.features[self.layer]
        assert values is not None
        if self.kind in ("global", "image"):
            return values
        assert descriptors.weights is not None
        return values - compute_weighted_median(values, descriptors.weights)

    def compute_cell_scores(self, descriptors: Descriptors) -> Tensor:
        """Return ``(batch, 1, *grid)`` raw scores: the log Mahalanobis distance, or the darkness."""
        values = self.select_values(descriptors)
        if self.mean is None or self.whitening is None:
            return remove_small_peaks(-values)
        centered = values.reshape(*values.shape[:2], -1) - self.mean.to(values.device)
        squared_distance = (self.whitening.to(values.device) @ centered).square().sum(1)
        scores = (squared_distance + _MIN_SQUARED_DISTANCE).log().reshape(values[:, :1].shape) / 2
        return remove_small_peaks(scores) if self.kind not in ("global", "image") else scores

    def compute_log_odds(self, descriptors: Descriptors) -> Tensor:
        scores = self.compute_cell_scores(descriptors)
        if self.kind == "global":
            assert descriptors.weights is not None
            scores = compute_weighted_median(scores, descriptors.weights).expand_as(scores)
        return (self.slope * (scores - self.midpoint)).clamp(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)


@dataclass(frozen=True)
class FeatureDensity:
    """The fitted detectors of one network, as ``models/density.pt`` stores them.

    Attributes:
        layers: the stride of each submodule that a detector reads.
        cell_size: network pixels per cell along each axis; empty for a classifier.
        channel_count: the number of the network's output channels, which is the index of the novelty channel.
        detectors: by the zoom factor of the input, since features depend on the scale.
        glass_levels: for colour images, the input value of each channel above which a region is bare glass. Glass
            differs from the tissue beside it, but is not novel.
    """

    layers: dict[str, Sequence[int]]
    cell_size: Sequence[int]
    channel_count: int
    detectors: dict[float, list[Detector]]
    glass_levels: Sequence[float] = ()

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> FeatureDensity:
        detectors = {zoom: [Detector(**fields) for fields in items] for zoom, items in stored["detectors"].items()}
        return cls(**{**stored, "detectors": detectors})


class NoveltyNetwork(nn.Module):
    """Appends the log odds of novelty to a network's output, as its last channel.

    Inferers blend, flip and resample that channel like the logits, and :class:`Calibration` applies it.
    """

    def __init__(self, network: nn.Module, density: FeatureDensity) -> None:
        super().__init__()
        self.network = network
        self.density = density
        self.accepts_any_size = getattr(network, "accepts_any_size", False)
        self.zoom = 1.0
        self.train(network.training)

    def with_zoom(self, zoom: float) -> NoveltyNetwork:
        """Return a view of this module for inputs that are magnified by ``zoom``."""
        view = copy(self)
        view.zoom = min(self.density.detectors, key=lambda fitted_zoom: abs(fitted_zoom - zoom))
        return view

    def forward(self, images: Tensor) -> Tensor:
        density = self.density
        logits, descriptors = run_with_descriptors(
            self.network, images, density.layers, density.cell_size, density.glass_levels
        )
        with torch.autocast(images.device.type, enabled=False):
            detectors = density.detectors[self.zoom]
            log_odds = torch.cat([detector.compute_log_odds(descriptors) for detector in detectors], 1)
            if (is_glass := descriptors.is_glass) is not None:
                is_relative = torch.tensor([detector.kind != "global" for detector in detectors], device=images.device)
                log_odds = log_odds.masked_fill(is_glass & is_relative[:, None, None], -_MAX_LOG_ODDS)
            log_odds = log_odds.exp().sum(1, keepdim=True).log()
            if density.cell_size:
                mode = "bilinear" if len(density.cell_size) == 2 else "trilinear"
                scale_factor = [float(size) for size in density.cell_size]
                log_odds = crop_to_shape(interpolate(log_odds, scale_factor=scale_factor, mode=mode), images.shape[2:])
        return torch.cat([logits.float(), log_odds], 1)
