"""The training loss: a data term, a weighted KL divergence to a prior, and Dice."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.losses import DiceLoss
from torch import Tensor, nn

from evseg.dirichlet import Dirichlet, MarginDirichlet
from evseg.losses.terms import LogFit, RedFit
from evseg.networks.heads import EvidentialHead, SoftmaxHead, to_plain_tensor
from evseg.networks.labels import AsyncLabelValidator, compute_label_range, convert_label
from evseg.utils.errors import UserError
from evseg.utils.labels import IGNORE_INDEX

_LEVEL_WEIGHT = 0.2
"""Weight of the terms that train a margin head's level. At 1 they compete with the data term for features."""

_MIN_RELU_LOGIT = 1e-6


def compute_weighted_mean(values: Tensor, weight: Tensor) -> Tensor:
    return (values * weight).sum() / weight.sum().clamp_min(1)


def _correct_label_noise(nll: Tensor, target: Tensor, weight: Tensor, noise_rate: Tensor | float) -> Tensor:
    """Return the NLL of labels that, with probability ``noise_rate``, are drawn from the batch's class frequencies.

    This is forward correction (Patrini et al., CVPR 2017). With a uniform distribution instead of the frequencies,
    noise would explain all labels of a rare class.
    """
    frequency = (target * weight[:, None]).sum((0, 2), keepdim=True) / weight.sum().clamp_min(1)
    noise_probability = noise_rate * (target * frequency).sum(1)
    return -torch.logaddexp(torch.as_tensor(1 - noise_rate).log() - nll, noise_probability.log())


class EvidentialLoss(nn.Module):
    """``fit + kl_weight * kl + dice_weight * (1 - Dice)``, in float32 even under autocast.

    With ``margin`` evidence, the fit and Dice train the probabilities as they would a softmax, with the prior as
    class weights. The KL then trains only the level of the evidence, which sets the vacuity.

    A label that is neither a class index nor ``ignore_label`` raises a ``UserError``. On a CUDA device, batches after
    the first are validated asynchronously: the invalid batch's loss is NaN, and a subsequent call raises the error.

    Args:
        head: converts the logits to an opinion.
        fit: a data term of :mod:`evseg.losses.terms`; :class:`LogFit` by default.
        kl: :class:`MaskedKL`, :class:`FullKL`, or None for no KL term.
        kl_weight: weight of the KL term. A controller overwrites it, and the ``prior`` attribute, before each step.
        dice_weight: weight of the soft Dice of the foreground classes' expected probabilities, pooled over the batch.
        ignore_label: pixels with this label are excluded.
        kl_pixels: the KL is averaged over about this many evenly spaced pixels of a batch. Its special
            functions take 25 times as long as the cross-entropy, and adjacent pixels are highly correlated.
        class_counts: number of training cases of each class. If given, the data term weights the probabilities by
            the class frequencies (logit adjustment; Menon et al., ICLR 2021). The KL term scales each class's
            evidence by its relative frequency, so that the penalty from all other cases does not suppress a rare class.
        discount_prior: scale the prior's excess over 1 like the evidence. Otherwise, with ``class_counts``, a prior
            above 1 gives the rarest class the most evidence for every input.
        recover_evidence: with ``relu`` evidence, give a negative logit of the true class the gradient that it would
            have just above 0. The loss value is unchanged. Otherwise a class without evidence never regains any.
        noise_rate: the assumed probability that a label was drawn at random; requires :class:`LogFit`. A controller
            may overwrite it.
    """

    def __init__(
        self,
        *,
        head: SoftmaxHead,
        fit: Callable[[Any, Tensor], Tensor] | None = None,
        kl: Callable[[Dirichlet, Tensor, Tensor], Tensor] | None = None,
        kl_weight: float = 0.1,
        dice_weight: float = 0.0,
        ignore_label: int = IGNORE_INDEX,
        kl_pixels: int = 16384,
        class_counts: Sequence[int] | None = None,
        discount_prior: bool = False,
        recover_evidence: bool = False,
        noise_rate: float = 0.0,
    ) -> None:
        super().__init__()
        self.head = head
        self.fit = fit or LogFit()
        self.kl = kl
        if not isinstance(head, EvidentialHead) and (kl is not None or not isinstance(self.fit, LogFit)):
            raise UserError(
                f"head={type(head).__name__} produces no evidence, so it requires fit=LogFit and kl=None. "
                "Use an EvidentialHead for the other terms."
            )
        if kl_weight < 0:
            raise UserError(f"kl_weight must not be negative; got {kl_weight}.")
        if not 0 <= noise_rate < 1 or (noise_rate and not isinstance(self.fit, LogFit)):
            raise UserError(
                f"noise_rate must be in [0, 1), and 0 unless fit=LogFit; got noise_rate={noise_rate} and "
                f"fit={type(self.fit).__name__}."
            )
        self.kl_weight = kl_weight
        self.noise_rate = noise_rate
        self.discount_prior = discount_prior
        has_relu = isinstance(head, EvidentialHead) and head.activation == "relu"
        # The gradient of RedFit's log evidence is unbounded at 0.
        self.recover_evidence = recover_evidence and has_relu and not isinstance(self.fit, RedFit)
        self.prior: Tensor | None = None
        self.dice_weight = dice_weight
        self.ignore_label = ignore_label
        self.kl_pixels = kl_pixels
        self.dice = DiceLoss(batch=True, smooth_nr=1, smooth_dr=1)
        self.log_frequency: Tensor | None = None
        if class_counts is not None:
            counts = torch.tensor(class_counts).float().clamp_min(1)
            self.log_frequency = (counts / counts.min()).log()[:, None]
        self._label_validator = AsyncLabelValidator()

    def forward(self, logits: Tensor, label: Tensor) -> Tensor:
        """
        Args:
            logits: ``(batch, class, *spatial)``.
            label: class indices ``(batch, 1, *spatial)`` or ``(batch, *spatial)``, or one-hot like ``logits``.
        """
        with torch.autocast(logits.device.type, enabled=False):
            return self.compute_loss(logits, label, self.kl_weight, self.prior, self.noise_rate or None)

    def convert_label(self, logits: Tensor, label: Tensor) -> Tensor:
        """Return ``label`` as class indices ``(batch, 1, *spatial)``."""
        return convert_label(label, logits.shape, self.head.classes or logits.shape[1])

    def compute_loss(
        self,
        logits: Tensor,
        label: Tensor,
        kl_weight: Tensor | float,
        prior: Tensor | None,
        noise_rate: Tensor | float | None = None,
    ) -> Tensor:
        """Return the loss for the given KL weight, per-class prior (None for all ones) and noise rate (None for 0)."""
        # The label's shape verifies the batch axis, so the head does not need MetaTensor metadata.
        logits = to_plain_tensor(logits)
        class_logits = self.head.select_class_logits(logits)
        batch_size, class_count = class_logits.shape[:2]
        class_logits = class_logits.reshape(batch_size, class_count, -1)
        label = self.convert_label(logits, label).reshape(batch_size, 1, -1)
        is_valid = label != self.ignore_label
        label = label * is_valid
        label_range = compute_label_range(label)
        self._label_validator.validate_range(label_range, class_count, "ignore_label", self.ignore_label)
        target = (label == torch.arange(class_count, device=label.device)[:, None]).to(class_logits.dtype)
        weight = is_valid[:, 0].to(class_logits.dtype)

        if self.recover_evidence:
            raised = class_logits.detach().clamp_min(_MIN_RELU_LOGIT) + (class_logits - class_logits.detach())
            class_logits = torch.where(target > 0, raised, class_logits)
        opinion = self.head(class_logits)
        if self.log_frequency is not None:
            self.log_frequency = self.log_frequency.to(logits.device)
            opinion = opinion.reweight_classes(self.log_frequency)
        if prior is not None and isinstance(opinion, MarginDirichlet):
            opinion = opinion.reweight_classes(prior.log()[:, None])
        fit = self.fit(opinion, target)
        if noise_rate is not None and isinstance(self.fit, LogFit):
            fit = _correct_label_noise(fit, target, weight, noise_rate)
        loss = compute_weighted_mean(fit, weight)
        if self.kl is not None:
            # An odd stride does not alias with the rows of a patch, whose sizes are even.
            pixels = (..., slice(None, None, (weight.numel() // self.kl_pixels) | 1))
            if isinstance(opinion, MarginDirichlet):
                level_loss = self._compute_level_loss(opinion.logits[pixels], target[pixels], kl_weight)
                loss = loss + compute_weighted_mean(level_loss, weight[pixels])
            else:
                divergence = self._compute_kl(class_logits[pixels], target[pixels], prior)
                loss = loss + kl_weight * compute_weighted_mean(divergence, weight[pixels])
        if self.dice_weight:
            dice = self.dice(opinion.probability[:, 1:] * is_valid, target[:, 1:] * is_valid)
            loss = loss + self.dice_weight * dice
        has_invalid_label = (label_range[0] < 0) | (label_range[1] >= class_count)
        return loss.masked_fill(has_invalid_label, torch.nan)

    def _compute_level_loss(self, logits: Tensor, target: Tensor, kl_weight: Tensor | float) -> Tensor:
        """The fit of the Dirichlet's mean raises the level, and the KL lowers it in proportion to the error.

        The KL is a sum over K - 1 classes, so its mean over them gives ``kl_weight`` one meaning for every K.
        """
        assert self.kl is not None
        opinion = MarginDirichlet(logits)
        error = 1 - (target * opinion.probability.detach()).sum(1)
        distribution = opinion.detach_mode()
        class_count = logits.shape[1]
        divergence = self.kl(distribution, target, logits.new_ones(1, class_count, 1)) / (class_count - 1)
        return _LEVEL_WEIGHT * (LogFit()(distribution, target) + kl_weight * error * divergence)

    def _compute_kl(self, logits: Tensor, target: Tensor, prior: Tensor | None) -> Tensor:
        assert self.kl is not None
        prior = logits.new_ones(logits.shape[1], 1) if prior is None else prior[:, None]
        opinion = self.head(logits)
        if self.log_frequency is not None:
            log_fractions = self.log_frequency - self.log_frequency.max()
            opinion = opinion.discount_evidence(log_fractions)
            if self.discount_prior:
                prior = 1 + (prior - 1) * log_fractions.exp()
        return self.kl(opinion, target, prior[None])
