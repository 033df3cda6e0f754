"""The loss of the auxiliary output that separates touching instances."""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from evseg.losses.evidential import EvidentialLoss
from evseg.networks.heads import to_plain_tensor
from evseg.utils.errors import UserError

_CORE_VALUE = 1
_BOUNDARY_VALUE = 2


class CoreLoss(nn.Module):
    """Adds a binary cross-entropy on the core logit, which predicts each instance eroded to its core.

    The core logit is the channel at index ``head.classes``, or the last channel if that is None.

    Args:
        classes: the loss of the class channels.
        weight: weight of the core term.
        seam_weight: relative weight of the boundary pixels between adjacent instances. They are rare, and
            determine whether the instances are separated.
    """

    target_keys = ("cores",)
    """The batch keys that the trainer passes to :meth:`forward` as keyword arguments."""

    def __init__(self, *, classes: EvidentialLoss, weight: float = 1.0, seam_weight: float = 5.0) -> None:
        super().__init__()
        self.class_loss = classes
        self.weight = weight
        self.seam_weight = seam_weight

    def forward(self, logits: Tensor, label: Tensor, cores: Tensor | None = None) -> Tensor:
        """
        Args:
            logits: ``(batch, class + 1, *spatial)``.
            label: as for :class:`EvidentialLoss`.
            cores: ``(batch, 1, *spatial)``: 1 in cores, 2 on boundaries between adjacent instances, and 0 elsewhere.
        """
        logits = to_plain_tensor(logits)
        label = self.class_loss.convert_label(logits, label)
        if cores is None or cores.shape != label.shape:
            raise UserError(
                f"CoreLoss requires cores of shape {tuple(label.shape)}; got "
                f"{None if cores is None else tuple(cores.shape)}. Create the batch key 'cores' with "
                "InstanceCoreTargetd, and use evseg.engines.Trainer, which passes it to the loss."
            )
        core_channel = self.class_loss.head.classes or -1
        if core_channel >= logits.shape[1]:
            raise UserError(
                f"CoreLoss requires a core logit after the head's classes={core_channel} channels; "
                f"got logits of shape {tuple(logits.shape)}. Increase the network's out_channels by 1; "
                "in an overlay, use '@num_outputs'."
            )

        cores = to_plain_tensor(cores)[:, 0]
        is_valid = label[:, 0] != self.class_loss.ignore_label
        pixel_weight = (1 + (self.seam_weight - 1) * (cores == _BOUNDARY_VALUE)) * is_valid
        target = (cores == _CORE_VALUE).float()
        core_loss = binary_cross_entropy_with_logits(logits[:, core_channel].float(), target, pixel_weight.float())
        return self.class_loss(logits, label) + self.weight * core_loss


def add_core_loss(
    *, classes: EvidentialLoss, enabled: bool, weight: float = 1.0, seam_weight: float = 5.0
) -> nn.Module:
    """Return a :class:`CoreLoss` with these arguments if ``enabled``, and else ``classes``."""
    return CoreLoss(classes=classes, weight=weight, seam_weight=seam_weight) if enabled else classes
