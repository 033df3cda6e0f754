"""The validation reward."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from evseg.dirichlet import Opinion
from evseg.metrics.calibration_error import compute_calibration_error, compute_confidence_histogram
from evseg.metrics.ranking import compute_uncertainty_error_curve

RewardTerms = dict[str, float | None]


def _compute_exact_mue(uncertainty: Tensor, correct: Tensor) -> float | None:
    if correct.all() or not correct.any():
        return None
    sorted_uncertainty, order = uncertainty.sort()
    curve = compute_uncertainty_error_curve(~correct[order], correct[order])
    # A threshold cannot separate equal values, so only the last index of each tie is a candidate.
    candidate_indices = sorted_uncertainty.unique_consecutive(return_counts=True)[1].cumsum(0) - 1
    return float(curve[candidate_indices].min())


@dataclass(frozen=True, kw_only=True)
class Reward:
    """The weights of the terms in ``accuracy - ece - mue - nll``. A weight of 0 disables its term.

    The paper has no ``nll`` term. Without it, a model that predicts only the class frequencies has an ECE of 0.
    ``vacuity`` weights a further penalty, the Brier score of the uncertainty as a probability of error.
    """

    accuracy: float = 1.0
    ece: float = 1.0
    mue: float = 1.0
    nll: float = 0.0
    vacuity: float = 0.0

    def compute_terms(self, opinion: Opinion, label: Tensor) -> RewardTerms:
        """Return the unweighted terms. MUE is None if all predictions are correct, or none is."""
        correct = (opinion.prediction == label).flatten()
        histogram = compute_confidence_histogram(opinion.confidence.flatten(), correct)
        terms = {
            "accuracy": float(correct.float().mean()),
            "ece": compute_calibration_error(histogram),
            "mue": _compute_exact_mue(opinion.uncertainty.flatten(), correct),
            "nll": -float(opinion.log_probability.gather(1, label).mean()),
        }
        if self.vacuity:
            terms["vacuity"] = float((opinion.uncertainty.flatten() - (~correct).float()).square().mean())
        return terms

    def __call__(self, terms: RewardTerms, *compared_terms: RewardTerms) -> float:
        """Return the weighted sum of the ``terms`` that are defined both there and in all ``compared_terms``."""
        weights = {name: weight if name == "accuracy" else -weight for name, weight in vars(self).items()}
        return sum(
            weights[name] * value
            for name, value in terms.items()
            if value is not None and all(other[name] is not None for other in compared_terms)
        )
