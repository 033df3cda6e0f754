"""From logits to a Dirichlet opinion: evidence, alpha, probability, belief, vacuity and KL.

Tensors are ``(batch, class, *spatial)``; classification has no spatial axes. Everything derives
from log(alpha), which stays finite where exponential evidence itself would overflow.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

LOG_ALPHA_MAX = 20.0
"""Upper bound of log(alpha) wherever alpha is materialized. Below it, the float64 KL is accurate to 1e-5."""

_MIN_EVIDENCE = 1e-30
_MIN_DISCOUNTED_VACUITY = 1e-4
"""Evidence is capped at this vacuity before a discount, which unbounded evidence could otherwise outweigh."""

NOVELTY_THRESHOLD = 0.5
"""A pixel is novel if at least this fraction of its evidence is discounted."""

REGION_THRESHOLD = 0.5
"""A pixel is in a region if the region's probability exceeds this."""


class Activation(NamedTuple):
    """An evidence function e(z), given as log(e + 1) and log(e)."""

    log_alpha: Callable[[Tensor], Tensor]
    log_evidence: Callable[[Tensor], Tensor]


def _create_activation(evidence_function: Callable[[Tensor], Tensor]) -> Activation:
    return Activation(
        log_alpha=lambda logits: evidence_function(logits).log1p(),
        log_evidence=lambda logits: evidence_function(logits).clamp_min(_MIN_EVIDENCE).log(),
    )


ACTIVATIONS = {
    "relu": _create_activation(torch.relu),
    "softplus": _create_activation(softplus),
    "exp": Activation(log_alpha=softplus, log_evidence=lambda logits: logits),
}
"""The evidence functions of a single logit."""

MARGIN_ACTIVATION = "margin"
"""The evidence of :class:`MarginDirichlet`, which depends on all logits."""


class UncertaintyScores(NamedTuple):
    """The attributes of an :class:`Opinion` that determine its review region. The first two are undiscounted."""

    uncertainty: Tensor
    error_probability: Tensor
    novelty: Tensor | None = None


class Opinion:
    """Class probabilities, and one uncertainty in [0, 1] for each pixel or sample.

    This base class is the softmax of its logits, and its uncertainty is 1 - confidence.
    """

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        # Without evidence, probabilities tie after rounding, so a logit scaling could change their maximum.
        self._class_scores = logits

    @property
    def novelty(self) -> Tensor | None:
        """The fraction of the evidence that was discounted, ``(batch, 1, *spatial)``, or None without a discount."""
        return None

    @property
    def undiscounted(self) -> Opinion:
        return self

    def select_case(self, index: int) -> Opinion:
        """Return the opinion of one case's logits, with a batch axis of size 1."""
        return Opinion(self.logits[index : index + 1])

    def reweight_classes(self, log_weights: Tensor) -> Opinion:
        """Return the opinion whose class probabilities are multiplied by ``exp(log_weights)`` and renormalized."""
        return Opinion(self.logits + log_weights)

    @cached_property
    def log_probability(self) -> Tensor:
        return self.logits.log_softmax(1)

    @cached_property
    def probability(self) -> Tensor:
        return self.log_probability.exp()

    @property
    def _has_binary_shortcut(self) -> bool:
        """Element-wise operators are faster than reductions over two classes, but their gradients differ at ties."""
        return self.logits.shape[1] == 2 and not self.log_probability.requires_grad

    @cached_property
    def _max_log_probability(self) -> tuple[Tensor, Tensor]:
        if self._has_binary_shortcut:
            return torch.maximum(*self.log_probability.split(1, 1)), torch.lt(*self._class_scores.split(1, 1)).long()
        indices = self._class_scores.max(1, keepdim=True)[1]
        return self.log_probability.gather(1, indices), indices

    @property
    def prediction(self) -> Tensor:
        """The most probable class, ``(batch, 1, *spatial)``."""
        return self._max_log_probability[1]

    @cached_property
    def confidence(self) -> Tensor:
        """The largest probability, ``(batch, 1, *spatial)``."""
        return self._max_log_probability[0].exp()

    @cached_property
    def error_probability(self) -> Tensor:
        """1 - confidence, computed as the sum over the other classes to avoid cancellation."""
        if self._has_binary_shortcut:
            return torch.minimum(*self.log_probability.split(1, 1)).exp()
        return self.probability.scatter(1, self.prediction, 0.0).sum(1, keepdim=True)

    @property
    def uncertainty(self) -> Tensor:
        return self.error_probability


class Dirichlet(Opinion):
    """Dir(alpha) with alpha = evidence + 1 (Sensoy et al., NeurIPS 2018). Its uncertainty is the vacuity."""

    def __init__(self, logits: Tensor, activation: str) -> None:
        super().__init__(logits)
        self.activation = activation
        self.log_alpha = ACTIVATIONS[activation].log_alpha(logits)

    def select_case(self, index: int) -> Dirichlet:
        return Dirichlet(self.logits[index : index + 1], self.activation)

    def reweight_classes(self, log_weights: Tensor) -> Dirichlet:
        """Multiply alpha by ``exp(log_weights)``. The weights are not evidence, so the vacuity is unchanged."""
        reweighted = Dirichlet(self.logits, self.activation)
        reweighted.log_alpha = self.log_alpha + log_weights
        reweighted._class_scores = reweighted.log_alpha
        reweighted.vacuity = self.vacuity
        return reweighted

    def discount_evidence(self, log_fractions: Tensor) -> Dirichlet:
        """Return the opinion whose evidence for each class is multiplied by ``exp(log_fractions)``."""
        return Dirichlet(self.log_evidence + log_fractions, "exp")

    @cached_property
    def log_probability(self) -> Tensor:
        """The log of the expected probability, alpha / S."""
        return self.log_alpha.log_softmax(1)

    @property
    def log_evidence(self) -> Tensor:
        return ACTIVATIONS[self.activation].log_evidence(self.logits)

    @cached_property
    def alpha(self) -> Tensor:
        return compute_clamped_alpha(self.log_alpha)

    @cached_property
    def vacuity(self) -> Tensor:
        """K / S, ``(batch, 1, *spatial)``."""
        log_strength = self.log_alpha[:, :1] - self.log_probability[:, :1]
        class_count = self.logits.shape[1]
        return (math.log(class_count) - log_strength).exp().clamp_max(1.0)

    @property
    def belief(self) -> Tensor:
        """Evidence / S. The beliefs and the vacuity sum to 1."""
        return -self.probability * (-self.log_alpha).expm1()

    @property
    def uncertainty(self) -> Tensor:
        return self.vacuity


class MarginDirichlet(Dirichlet):
    """A Dirichlet whose mode is the softmax of the logits, and whose total evidence grows with their margin.

    With q = softmax(logits), the evidence is ``q * exp(level) * (K - 1) / (1 - max(q))``. The level is the mean logit,
    which q does not depend on. ``probability`` is the mode q, not the mean alpha / S.
    """

    def __init__(self, logits: Tensor) -> None:
        Opinion.__init__(self, logits)
        self.activation = MARGIN_ACTIVATION

    def select_case(self, index: int) -> MarginDirichlet:
        return MarginDirichlet(self.logits[index : index + 1])

    def reweight_classes(self, log_weights: Tensor) -> MarginDirichlet:
        """Multiply the mode by ``exp(log_weights)`` and renormalize it. The level is unchanged."""
        return MarginDirichlet(self.logits + (log_weights - log_weights.mean()))

    def detach_mode(self) -> Dirichlet:
        """Return the same distribution, with the mean as its ``probability``, and a gradient only through the level."""
        return Dirichlet(self.log_evidence.detach() + (self._level - self._level.detach()), "exp")

    @cached_property
    def _level(self) -> Tensor:
        return self.logits.mean(1, keepdim=True)

    @cached_property
    def _log_total_evidence(self) -> Tensor:
        return self._level + math.log(self.logits.shape[1] - 1) - self.error_probability.clamp_min(_MIN_EVIDENCE).log()

    @cached_property
    def log_probability(self) -> Tensor:
        return self.logits.log_softmax(1)

    @property
    def log_evidence(self) -> Tensor:
        return self.log_probability + self._log_total_evidence

    @cached_property
    def log_alpha(self) -> Tensor:  # type: ignore[override]
        return softplus(self.log_evidence)

    @cached_property
    def vacuity(self) -> Tensor:
        return (math.log(self.logits.shape[1]) - self._log_total_evidence).sigmoid()

    @property
    def belief(self) -> Tensor:
        return self.probability * (1 - self.vacuity)


class DiscountedOpinion(Opinion):
    """An opinion whose evidence is multiplied by ``1 - novelty``. Its prediction is unchanged.

    This mixes the probabilities with the uniform distribution. A softmax opinion is treated as a Dirichlet whose
    evidence is all for the predicted class.

    Args:
        opinion: the opinion before the discount.
        novelty_log_odds: ``(batch, 1, *spatial)``.
        probability_offset: subtracted from the log odds that discount the probabilities, but not the uncertainty.
    """

    def __init__(self, opinion: Opinion, novelty_log_odds: Tensor, probability_offset: float = 0.0) -> None:
        super().__init__(opinion.logits)
        self._opinion = opinion
        self._log_odds = novelty_log_odds
        self._probability_offset = probability_offset
        self._uniform_probability = 1 / opinion.logits.shape[1]
        self._is_evidential = isinstance(opinion, Dirichlet)
        vacuity = opinion.uncertainty if self._is_evidential else opinion.uncertainty / (1 - self._uniform_probability)
        # With e -> t * e, the odds of the uniform component are vacuity * (1 - t) / t.
        mixture_odds = vacuity.clamp_min(_MIN_DISCOUNTED_VACUITY) * novelty_log_odds.exp()
        self._uncertainty_weight = mixture_odds / (1 + mixture_odds)
        self._uniform_weight = self._uncertainty_weight
        if probability_offset:
            self._uniform_weight = mixture_odds / (math.exp(probability_offset) + mixture_odds)

    def _mix_with_uniform(self, values: Tensor, uniform_value: float) -> Tensor:
        return torch.addcmul(values, self._uniform_weight, uniform_value - values)

    def select_case(self, index: int) -> DiscountedOpinion:
        opinion = self._opinion.select_case(index)
        return DiscountedOpinion(opinion, self._log_odds[index : index + 1], self._probability_offset)

    @cached_property
    def novelty(self) -> Tensor:
        return self._log_odds.sigmoid()

    @property
    def undiscounted(self) -> Opinion:
        return self._opinion

    @cached_property
    def probability(self) -> Tensor:
        return self._mix_with_uniform(self._opinion.probability, self._uniform_probability)

    @cached_property
    def log_probability(self) -> Tensor:
        return self.probability.clamp_min(_MIN_EVIDENCE).log()

    @property
    def prediction(self) -> Tensor:
        return self._opinion.prediction

    @cached_property
    def confidence(self) -> Tensor:
        return self._mix_with_uniform(self._opinion.confidence, self._uniform_probability)

    @cached_property
    def error_probability(self) -> Tensor:
        return self._mix_with_uniform(self._opinion.error_probability, 1 - self._uniform_probability)

    @cached_property
    def uncertainty(self) -> Tensor:
        uncertainty = self._opinion.uncertainty
        max_uncertainty = 1.0 if self._is_evidential else 1 - self._uniform_probability
        return torch.addcmul(uncertainty, self._uncertainty_weight, max_uncertainty - uncertainty)


def compute_region_probability(opinion: Opinion, class_indices: list[int]) -> Tensor:
    """Return the probability of a union of classes, ``(batch, 1, *spatial)``.

    A Dirichlet's classes merge by adding their alpha, so their probabilities add too. The novelty discount is omitted,
    because it changes no prediction.
    """
    return opinion.undiscounted.probability[:, class_indices].sum(1, keepdim=True).clamp_max(1.0)


def compute_clamped_alpha(log_alpha: Tensor) -> Tensor:
    """Return ``exp(min(log_alpha, LOG_ALPHA_MAX))``, with a straight-through gradient above the bound."""
    excess = (log_alpha.detach() - LOG_ALPHA_MAX).relu()
    return (log_alpha - excess).exp()


def compute_kl_divergence(alpha: Tensor, prior: Tensor) -> Tensor:
    """KL[Dir(alpha) || Dir(prior)] along axis 1, ``(batch, *spatial)``. ``prior`` broadcasts against ``alpha``.

    The terms grow as alpha log(alpha) and cancel to log(alpha), so they are computed in float64.
    """
    output_dtype = alpha.dtype
    alpha = alpha.double()
    prior = prior.double()
    strength = alpha.sum(1)
    prior_strength = prior.sum(1)
    class_terms = ((alpha - prior) * alpha.digamma() - alpha.lgamma()).sum(1) + prior.lgamma().sum(1)
    strength_terms = (strength - prior_strength) * strength.digamma() - strength.lgamma() + prior_strength.lgamma()
    return (class_terms - strength_terms).to(output_dtype)
