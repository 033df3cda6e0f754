"""Per-pixel loss terms. ``target`` is one-hot, ``(batch, class, *spatial)``; results are ``(batch, *spatial)``."""

from __future__ import annotations

from torch import Tensor

from evseg.dirichlet import Dirichlet, Opinion, compute_clamped_alpha, compute_kl_divergence


class LogFit:
    """log S - log alpha_y. With a softmax head, this is the cross-entropy."""

    def __call__(self, opinion: Opinion, target: Tensor) -> Tensor:
        return -(target * opinion.log_probability).sum(1)


class DigammaFit:
    """digamma(S) - digamma(alpha_y): the expected cross-entropy under the Dirichlet."""

    def __call__(self, opinion: Dirichlet, target: Tensor) -> Tensor:
        return opinion.alpha.sum(1).digamma() - (target * opinion.alpha).sum(1).digamma()


class SquaredErrorFit:
    """The expected squared error under the Dirichlet (Sensoy et al., NeurIPS 2018)."""

    def __call__(self, opinion: Dirichlet, target: Tensor) -> Tensor:
        probability = opinion.probability
        squared_error = (target - probability).square().sum(1)
        variance = (probability * (1 - probability)).sum(1) / (opinion.alpha.sum(1) + 1)
        return squared_error + variance


class RedFit:
    """:class:`LogFit` minus the vacuity times the true class's log evidence (Pandey and Yu, ICML 2023)."""

    def __call__(self, opinion: Dirichlet, target: Tensor) -> Tensor:
        log_fit = LogFit()(opinion, target)
        regularizer = (opinion.vacuity.detach() * target * opinion.log_evidence).sum(1)
        return log_fit - regularizer


class FullKL:
    """KL[Dir(alpha) || Dir(prior)], which also penalizes the true class's evidence."""

    def __call__(self, opinion: Dirichlet, target: Tensor, prior: Tensor) -> Tensor:
        alpha = compute_clamped_alpha(opinion.log_alpha.double())
        return compute_kl_divergence(alpha, prior).to(target.dtype)


class MaskedKL:
    """The KL with the true class's alpha set to its prior, which penalizes only the evidence for other classes."""

    def __call__(self, opinion: Dirichlet, target: Tensor, prior: Tensor) -> Tensor:
        alpha = compute_clamped_alpha(opinion.log_alpha.double())
        masked_alpha = target * prior + (1 - target) * alpha
        return compute_kl_divergence(masked_alpha, prior).to(target.dtype)
