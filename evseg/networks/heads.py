"""Heads convert any backbone's logits to an opinion. They have no parameters."""

from __future__ import annotations

import torch
from monai.data import MetaTensor
from torch import Tensor, nn

from evseg.dirichlet import ACTIVATIONS, MARGIN_ACTIVATION, Dirichlet, MarginDirichlet, Opinion
from evseg.utils.errors import UserError, check_choice

_MIN_CLASS_COUNT = 2
_BATCH_AXIS_ADVICE = "For a decollated (class, *spatial) tensor, pass logits[None]."


def to_plain_tensor(tensor: Tensor) -> Tensor:
    """Drop MetaTensor metadata, which would be copied by every operation."""
    return tensor.as_tensor() if isinstance(tensor, MetaTensor) else tensor


def _is_decollated(logits: Tensor) -> bool:
    """Return whether MetaTensor metadata identify ``logits`` as one channel-first case."""
    if not isinstance(logits, MetaTensor) or logits.is_batch:
        return False
    # ``case[None]`` does not set is_batch, but a leading axis of size 1 cannot be the class axis.
    return logits.shape[0] > 1 and logits.ndim > 2 and logits.spatial_ndim >= logits.ndim - 1


class SoftmaxHead(nn.Module):
    """The baseline: probabilities without evidence.

    The input must have a batch axis. A decollated tensor is rejected if ``classes`` is set or if it is a
    ``MetaTensor``; otherwise it is indistinguishable from a batch with one spatial axis fewer.

    Args:
        classes: number of leading channels that are class logits. By default, all channels are.
        max_extra_channels: maximum number of auxiliary channels, such as cores and novelty, after the class logits.
    """

    def __init__(self, *, classes: int | None = None, max_extra_channels: int = 2) -> None:
        super().__init__()
        self.classes = classes
        self.max_extra_channels = max_extra_channels

    def _check_shape(self, logits: Tensor) -> None:
        channel_count = logits.shape[1] if logits.ndim > 1 else 0
        if self.classes is not None:
            if not self.classes <= channel_count <= self.classes + self.max_extra_channels:
                raise UserError(
                    f"logits must have shape (batch, channel, *spatial) with classes={self.classes} channels, plus "
                    f"at most max_extra_channels={self.max_extra_channels}; got {tuple(logits.shape)}. "
                    f"{_BATCH_AXIS_ADVICE}"
                )
        elif channel_count < _MIN_CLASS_COUNT:
            raise UserError(
                f"logits must have shape (batch, class, *spatial) with at least {_MIN_CLASS_COUNT} classes; "
                f"got {tuple(logits.shape)}. {_BATCH_AXIS_ADVICE}"
            )
        elif _is_decollated(logits):
            raise UserError(
                f"logits of shape {tuple(logits.shape)} is a MetaTensor whose metadata indicate no batch axis. "
                f"{_BATCH_AXIS_ADVICE} For a batch, set the head's classes or pass logits.as_tensor()."
            )

    def select_class_logits(self, logits: Tensor) -> Tensor:
        """Return the class channels as a contiguous plain tensor, in at least float32."""
        self._check_shape(logits)
        dtype = torch.promote_types(logits.dtype, torch.float32)
        return to_plain_tensor(logits)[:, : self.classes].to(dtype).contiguous()

    def forward(self, logits: Tensor) -> Opinion:
        """``logits`` is ``(batch, class, *spatial)``, with any number of spatial axes."""
        return Opinion(self.select_class_logits(logits))


class EvidentialHead(SoftmaxHead):
    """Converts logits to Dirichlet evidence.

    Args:
        activation: ``margin`` (see :class:`MarginDirichlet`), ``exp``, ``softplus`` or ``relu``. Only with
            ``margin`` do the probabilities learn as fast as a softmax. The others have vanishing gradients below 0.
        classes: as for :class:`SoftmaxHead`.
        max_extra_channels: as for :class:`SoftmaxHead`.
    """

    def __init__(self, *, activation: str = "exp", classes: int | None = None, max_extra_channels: int = 2) -> None:
        super().__init__(classes=classes, max_extra_channels=max_extra_channels)
        check_choice("activation", activation, [*ACTIVATIONS, MARGIN_ACTIVATION])
        self.activation = activation

    def forward(self, logits: Tensor) -> Dirichlet:
        class_logits = self.select_class_logits(logits)
        if self.activation == MARGIN_ACTIVATION:
            return MarginDirichlet(class_logits)
        return Dirichlet(class_logits, self.activation)
