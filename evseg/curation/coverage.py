"""Greedy selection of the images that cover most of a pool's weight: a weighted facility location problem.

An image covers another by a Gaussian kernel of their embeddings' distance. An image's gain is the weight that it adds
to what the labelled and the selected images cover. Time and memory are linear in the size of the pool.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

MAX_DUPLICATE_DIFFERENCE = 0.35
"""Near-duplicates differ by less than this in every cell of their standardized thumbnails."""

_MAX_REFERENCE_COUNT = 2048
"""A larger pool's gains are estimated on a sample of this size."""
_MIN_BLOCK_SIZE = 32
_MAX_BLOCK_SIZE = 2048
_PROBE_STRIDE = 37
_MIN_VARIANCE = 1e-12


def _sample_references(indices: Tensor) -> Tensor:
    order = torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))
    return indices[order[:_MAX_REFERENCE_COUNT]]


class _Coverage:
    """The largest similarity of each image to a labelled or selected one, and the gains that follow from it."""

    def __init__(self, embeddings: Tensor, weights: Tensor, is_labeled: Tensor) -> None:
        # The mean squared distance becomes 2, so that two unrelated images have a similarity near exp(-2).
        variance, mean = torch.var_mean(embeddings, 0, correction=0)
        self.embeddings = (embeddings - mean).div_(variance.sum().clamp_min(_MIN_VARIANCE).sqrt())
        self.squared_norms = torch.linalg.vector_norm(self.embeddings, dim=1).square()
        self.covered = torch.zeros(len(weights))
        self.add_images(_sample_references(is_labeled.nonzero()[:, 0]))
        candidates = (~is_labeled).nonzero()[:, 0]
        self.references = _sample_references(candidates)
        self.reference_weights = weights[self.references] * len(candidates) / len(self.references)
        # A candidate's own weight counts exactly once, whether or not the sample contains it.
        self.self_weights = weights.index_add(0, self.references, self.reference_weights, alpha=-1)

    def _compute_similarity(self, rows: Tensor | slice, columns: Tensor) -> Tensor:
        exponents = self.embeddings[rows] @ (2 * self.embeddings[columns].T)
        return exponents.sub_(self.squared_norms[rows, None]).sub_(self.squared_norms[columns]).exp_().clamp_max_(1)

    def add_images(self, indices: Tensor) -> None:
        for start in range(0, len(indices), _MIN_BLOCK_SIZE):
            similarity = self._compute_similarity(slice(None), indices[start : start + _MIN_BLOCK_SIZE])
            self.covered = self.covered.maximum(similarity.amax(1))

    def compute_gains(self, indices: Tensor) -> Tensor:
        increase = self._compute_similarity(indices, self.references).sub_(self.covered[self.references]).relu_()
        return increase @ self.reference_weights + self.self_weights[indices] * (1 - self.covered[indices])


def _find_best_candidate(coverage: _Coverage, bounds: Tensor) -> int:
    """Gains never increase, so only the candidates with the highest upper ``bounds`` are updated, in place."""
    block_size = _MIN_BLOCK_SIZE
    best_index, best_gain = -1, -math.inf
    while True:
        top_bounds, indices = bounds.topk(min(block_size, len(bounds)))
        if top_bounds[0] <= best_gain:
            return best_index
        indices = indices[top_bounds > best_gain]
        gains = coverage.compute_gains(indices)
        bounds[indices] = gains
        if gains.max() > best_gain:
            best_index, best_gain = int(indices[gains.argmax()]), float(gains.max())
        block_size = min(2 * block_size, _MAX_BLOCK_SIZE)


def iterate_selection(
    embeddings: Tensor, thumbnails: Tensor, weights: Tensor, is_labeled: Tensor
) -> Iterator[tuple[int, float]]:
    """Yield each selected image's index and gain, best first. The gain is a fraction of the unlabelled images' weight.

    Labelled images are never selected, nor are near-duplicates of a labelled or a selected image.

    Args:
        embeddings: ``(image, feature)``.
        thumbnails: ``(image, cell)``, standardized.
        weights: ``(image,)``, positive.
        is_labeled: ``(image,)``.
    """
    if is_labeled.all():
        return
    coverage = _Coverage(embeddings, weights, is_labeled)
    total_weight = float(weights[~is_labeled].sum())
    probes = thumbnails[:, ::_PROBE_STRIDE].T.float().contiguous()
    bounds = torch.where(is_labeled, -math.inf, math.inf)
    while (index := _find_best_candidate(coverage, bounds)) >= 0:
        gain = float(bounds[index])
        # Most images already differ in a few cells, so their other cells are not compared.
        similar = ((probes - probes[:, index, None]).abs_().amax(0) < MAX_DUPLICATE_DIFFERENCE).nonzero()[:, 0]
        duplicates = similar[(thumbnails[similar] - thumbnails[index]).abs_().amax(1) < MAX_DUPLICATE_DIFFERENCE]
        bounds[duplicates] = bounds[index] = -math.inf
        if not is_labeled[duplicates].any():
            coverage.add_images(torch.tensor([index]))
            yield index, max(gain, 0) / total_weight
