"""Logit scaling: one scale and one shift of the class logits."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from evseg.dirichlet import Opinion
from evseg.metrics.calibration_error import compute_calibration_error, compute_confidence_histogram
from evseg.networks.heads import SoftmaxHead

_FOLD_COUNT = 10
_MAX_LOG_FACTOR = 1.0
_L2_WEIGHT = 1e-4
"""Regularization towards the identity keeps the parameters finite on cases without errors."""


@dataclass(frozen=True)
class LogitScaling:
    """``scale * logits + shift``. It changes the confidence, and preserves the order of the classes."""

    scale: float = 1.0
    shift: float = 0.0

    def __call__(self, head: SoftmaxHead, logits: Tensor) -> Opinion:
        if self == LogitScaling():
            return head(logits)
        return head(self.scale * head.select_class_logits(logits) + self.shift)


def _compute_nll(opinion: Opinion, label: Tensor) -> Tensor:
    return -opinion.log_probability.gather(1, label).mean()


def _compute_nll_and_ece(opinion: Opinion, label: Tensor) -> Tensor:
    histogram = compute_confidence_histogram(opinion.confidence.flatten(), (opinion.prediction == label).flatten())
    return torch.tensor([float(_compute_nll(opinion, label)), compute_calibration_error(histogram)])


@torch.enable_grad()
def _minimize_nll(head: SoftmaxHead, logits: Tensor, label: Tensor) -> LogitScaling:
    parameters = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.LBFGS([parameters], max_iter=20, tolerance_change=1e-7, line_search_fn="strong_wolfe")

    def compute_objective() -> Tensor:
        optimizer.zero_grad()
        opinion = head(parameters[0].exp() * logits + parameters[1])
        objective = _compute_nll(opinion, label) + _L2_WEIGHT * parameters.square().sum()
        objective.backward()
        return objective

    optimizer.step(compute_objective)
    log_scale, shift = parameters.detach()
    return LogitScaling(float(log_scale.exp()), float(shift))


def fit_logit_scaling(head: SoftmaxHead, logits: Tensor, label: Tensor, case_index: Tensor) -> LogitScaling:
    """Return the maximum-likelihood scaling if it lowers both NLL and ECE in cross-validation, else the identity.

    Args:
        head: converts the logits to an opinion.
        logits: class logits ``(1, class, n)`` of held-out pixels or samples.
        label: class indices ``(1, 1, n)``, without ignored pixels.
        case_index: ``(n,)``, the case of each pixel. A case is never split between folds.
    """
    fold_index = case_index.unique(return_inverse=True)[1] % _FOLD_COUNT
    if not fold_index.any():
        return LogitScaling()
    out_of_fold_logits = logits.clone()
    for fold in fold_index.unique():
        is_held_out = fold_index == fold
        scaling = _minimize_nll(head, logits[..., ~is_held_out], label[..., ~is_held_out])
        out_of_fold_logits[..., is_held_out] = scaling(head, logits[..., is_held_out]).logits

    scaled_errors = _compute_nll_and_ece(head(out_of_fold_logits), label)
    unscaled_errors = _compute_nll_and_ece(head(logits), label)
    return _minimize_nll(head, logits, label) if (scaled_errors < unscaled_errors).all() else LogitScaling()


def transfer_logit_scaling(
    head: SoftmaxHead, scaling: LogitScaling, logits: Tensor, reference_logits: Tensor
) -> LogitScaling:
    """Return ``scaling``, which calibrates a reference model, with its scale adjusted to another model.

    Both models then expect the same fraction of errors on held-out pixels, whose labels are not needed. That varies
    far less between cases than the errors themselves, so a few cases suffice.
    """
    expected_error = float(scaling(head, reference_logits).error_probability.mean())

    def adjust_scale(log_factor: float) -> LogitScaling:
        return LogitScaling(scaling.scale * math.exp(log_factor), scaling.shift)

    def compute_mismatch(log_factor: float) -> float:
        return abs(float(adjust_scale(log_factor)(head, logits).error_probability.mean()) - expected_error)

    return adjust_scale(minimize_scalar(compute_mismatch, bounds=(-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR)).x)
