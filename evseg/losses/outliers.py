"""Outlier exposure: the loss of inputs that belong to no class."""

from __future__ import annotations

from torch import Tensor, nn

from evseg.losses.evidential import EvidentialLoss, compute_weighted_mean
from evseg.networks.heads import to_plain_tensor

_MIN_UNCERTAINTY = 1e-30


class OutlierLoss(nn.Module):
    """Adds ``-log(uncertainty)`` of the samples whose label is ``ignore_label`` (after Hendrycks et al., ICLR 2019).

    The term reduces their evidence or, with a softmax head, their confidence.

    Args:
        classes: the loss of the other samples.
        weight: weight of the outliers' mean loss, relative to that of the other samples.
    """

    def __init__(self, *, classes: EvidentialLoss, weight: float = 0.1) -> None:
        super().__init__()
        self.class_loss = classes
        self.weight = weight

    def forward(self, logits: Tensor, label: Tensor) -> Tensor:
        logits = to_plain_tensor(logits)
        label = self.class_loss.convert_label(logits, label)
        is_outlier = label == self.class_loss.ignore_label
        penalty = -self.class_loss.head(logits).uncertainty.clamp_min(_MIN_UNCERTAINTY).log()
        return self.class_loss(logits, label) + self.weight * compute_weighted_mean(penalty, is_outlier)
