"""Deep supervision: in training, coarser decoder stages predict the classes too, and get a loss of their own.

As in MONAI's ``DynUNet``, a network then returns ``(batch, output, class, *spatial)``, with the final logits first.
In evaluation mode it returns only those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.networks.layers import Conv
from monai.networks.nets import DynUNet
from torch import Tensor, nn
from torch.nn.functional import interpolate

from evseg.utils.errors import UserError


class SupervisionHeads(nn.ModuleList):
    """One 1 x 1 convolution for each of the ``count`` decoder stages before the last.

    Args:
        spatial_dims: 2 or 3.
        decoder_widths: the channel count of every decoder stage, from coarse to fine.
        out_channels: as for the network.
        count: the number of heads.
    """

    def __init__(self, spatial_dims: int, decoder_widths: Sequence[int], out_channels: int, count: int) -> None:
        if not 0 <= count < len(decoder_widths):
            raise UserError(f"supervision_heads must be from 0 to {len(decoder_widths) - 1}; got {count}.")
        widths = list(reversed(decoder_widths))[1 : count + 1]
        super().__init__(Conv[Conv.CONV, spatial_dims](width, out_channels, 1) for width in widths)

    def forward(self, logits: Tensor, stages: list[Tensor]) -> Tensor:
        """In training, stack ``logits`` with each head's, at their size. ``stages`` are the decoder's outputs."""
        outputs = [logits]
        if self.training:
            mode = "bilinear" if logits.dim() == 4 else "trilinear"
            for index, head in enumerate(self):
                outputs.append(interpolate(head(stages[-2 - index]), logits.shape[2:], mode=mode).to(logits.dtype))
        return torch.stack(outputs, 1) if len(outputs) > 1 else logits


class DeepSupervisionDynUNet(DynUNet):
    """Accepts the arguments of ``DynUNet``, whose own deep supervision keeps each step's activations in the module.

    That prevents copying the network, and keeps an autograd graph alive during the capture of a CUDA graph.

    Args:
        supervision_heads: the number of coarser decoder stages that predict in training.
    """

    def __init__(self, *, supervision_heads: int = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        decoder_widths = list(reversed(self.filters[:-1]))
        self.supervision = SupervisionHeads(self.spatial_dims, decoder_widths, self.out_channels, supervision_heads)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.input_block(x)]
        for downsample in self.downsamples:
            skips.append(downsample(skips[-1]))
        stages = [self.bottleneck(skips[-1])]
        for upsample in self.upsamples:
            stages.append(upsample(stages[-1], skips.pop()))
        return self.supervision(self.output_block(stages[-1]), stages)


def compute_deep_supervision_loss(compute_loss: Callable[[Tensor], Tensor], outputs: Tensor) -> Tensor:
    """Return the weighted mean of the losses of stacked ``outputs``. As in nnU-Net, each has half the last's weight."""
    weights = [0.5**index for index in range(outputs.shape[1])]
    losses = [weight * compute_loss(logits) for weight, logits in zip(weights, outputs.unbind(1), strict=True)]
    return torch.stack(losses).sum(0) / sum(weights)
