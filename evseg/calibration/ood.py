"""Image-level out-of-distribution (OOD) detection.

Vacuity is not sufficient: a network confidently labels a blank image as background. Each image is therefore
summarized by colour, contrast and gradient statistics, which are compared with those of the in-distribution images.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import interpolate

_SCALE_COUNT = 4
_VARIANCE_EPSILON = 1e-6
_LOG_EPSILON = 1e-4
_MIN_FEATURE_STD = 0.05
_LEAVE_ONE_OUT_COUNT = 200
_DISTANCE_QUANTILE = 0.95
_MIN_DISTANCE = 3.0
_LIMIT_FACTOR = 1.3


def extract_features(image: Tensor) -> list[float]:
    """Return the feature vector of a preprocessed ``(channel, *spatial)`` image.

    It consists of each channel's mean and its regression slope on the brightness, and the log standard deviations
    of the brightness, of the regression residual, and of the finite differences at four scales.
    """
    pixels = image.flatten(1)
    centered = pixels - pixels.mean(1, keepdim=True)
    brightness = centered.mean(0)
    variance = brightness.square().mean() + _VARIANCE_EPSILON
    slopes = (centered * brightness).mean(1) / variance
    residual = centered - slopes[:, None] * brightness
    variances = [variance, residual.square().mean()]
    pyramid_level = brightness.view(1, 1, *image.shape[1:])
    for _ in range(_SCALE_COUNT):
        axes = [axis for axis in range(2, pyramid_level.ndim) if pyramid_level.shape[axis] > 1]
        squared_gradients = [pyramid_level.diff(dim=axis).square().mean() for axis in axes]
        variances.append(sum(squared_gradients, variance.new_zeros(())))
        half_size = [max(1, size // 2) for size in pyramid_level.shape[2:]]
        pyramid_level = interpolate(pyramid_level, half_size, mode="area")
    log_stds = (torch.stack(variances) + _LOG_EPSILON).log() / 2
    return torch.cat([pixels.mean(1), 2 * slopes, log_stds]).tolist()


def _fit_gaussian(features: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the mean and the precision matrix. Fewer cases give more shrinkage towards a diagonal covariance."""
    case_count, feature_count = features.shape
    mean = features.mean(0)
    centered = features - mean
    covariance = centered.T @ centered / case_count
    sample_weight = case_count / (case_count + feature_count / 2)
    diagonal = (1 - sample_weight) * covariance.diagonal() + _MIN_FEATURE_STD**2
    return mean, np.linalg.inv(sample_weight * covariance + np.diag(diagonal))


def _compute_mahalanobis_distance(
    features: NDArray[np.float64], mean: NDArray[np.float64], precision: NDArray[np.float64]
) -> float:
    offset = features - mean
    return float(np.sqrt(offset @ precision @ offset))


@dataclass(frozen=True)
class OODDetector:
    """A Gaussian over image features. An image whose Mahalanobis distance exceeds ``limit`` is out of distribution."""

    mean: list[float]
    precision: list[list[float]]
    limit: float

    @classmethod
    def fit(cls, features: Sequence[Sequence[float]]) -> OODDetector:
        """Fit to each case's :func:`extract_features`. ``limit`` is 1.3 times the 95% leave-one-out distance."""
        matrix = np.array(features)
        stride = max(1, len(matrix) // _LEAVE_ONE_OUT_COUNT)
        distances = [
            _compute_mahalanobis_distance(matrix[index], *_fit_gaussian(np.delete(matrix, index, 0)))
            for index in range(0, len(matrix), stride)
        ]
        limit = _LIMIT_FACTOR * max(float(np.quantile(distances, _DISTANCE_QUANTILE)), _MIN_DISTANCE)
        mean, precision = _fit_gaussian(matrix)
        return cls(mean.tolist(), precision.tolist(), limit)

    def compute_score(self, image: Tensor) -> float:
        """Return the image's distance divided by ``limit``. A score above 1 is out of distribution."""
        features = np.array(extract_features(image))
        return _compute_mahalanobis_distance(features, np.array(self.mean), np.array(self.precision)) / self.limit
