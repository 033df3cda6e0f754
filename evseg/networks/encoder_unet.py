"""The decoder that the 2D U-Nets with an ImageNet encoder share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from evseg.networks.deep_supervision import SupervisionHeads
from evseg.utils.errors import UserError

STRIDE = 32
"""The total downsampling factor of the encoder."""

STAGE_COUNT = 4


def create_conv_block(convolution: nn.Conv2d) -> nn.Sequential:
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels), nn.ReLU(inplace=True))


def _create_projections(in_widths: Sequence[int], out_widths: Sequence[int]) -> nn.ModuleList:
    pairs = zip(in_widths, out_widths, strict=True)
    return nn.ModuleList(nn.Conv2d(in_width, out_width, 1) for in_width, out_width in pairs)


def _upsample_features(x: Tensor) -> Tensor:
    return interpolate(x, scale_factor=2.0, mode="bilinear")


def pad_reflect_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Pad the end of each spatial axis to a multiple of ``multiple`` by symmetric reflection.

    Training patches are padded by reflection too, so zero or replicate padding would reduce accuracy at the border.
    Unlike ``torch.nn.functional.pad``, the padding may exceed the input size.
    """
    for axis in range(2, x.dim()):
        size = x.shape[axis]
        period = 2 * size
        padded_size = (size + multiple - 1) // multiple * multiple
        index = torch.arange(padded_size, device=x.device)
        index = index - index // period * period  # ONNX export does not support % with a dynamic divisor
        x = x.index_select(axis, torch.minimum(index, period - 1 - index))
    return x


def check_widths(widths: Sequence[int], decoder_widths: Sequence[int]) -> None:
    if len(widths) != STAGE_COUNT or len(decoder_widths) != STAGE_COUNT:
        raise UserError(
            f"widths and decoder_widths must each list {STAGE_COUNT} channel counts; "
            f"got widths={list(widths)} and decoder_widths={list(decoder_widths)}."
        )


class EncoderUNet(nn.Module):
    """Maps ``(batch, in_channels, H, W)`` of any size to logits ``(batch, out_channels, H, W)``.

    The decoder adds its skip connections instead of concatenating them, and computes the logits at half
    resolution before upsampling them. It takes about an eighth of a ResNet-18's computation.

    Args:
        encoder: receives pretrained weights. A subclass applies it in ``_encode_images``.
        feature_widths: the channel counts of the features at strides 2 to 32.
        out_channels: number of classes, plus any auxiliary outputs.
        decoder_widths: the decoder's channel counts at strides 16 to 2.
        supervision_heads: the number of coarser decoder stages that also predict in training; see
            :mod:`evseg.networks.deep_supervision`.
    """

    __constants__ = ("accepts_any_size",)  # keeps the attribute in a TorchScript module
    accepts_any_size = True

    def __init__(
        self,
        encoder: nn.Module,
        feature_widths: Sequence[int],
        out_channels: int,
        decoder_widths: Sequence[int],
        supervision_heads: int,
    ) -> None:
        super().__init__()
        self.total_stride = STRIDE  # TorchScript cannot read a global integer
        self.encoder: Any = encoder
        self.reduce = _create_projections((feature_widths[-1], *decoder_widths[:-1]), decoder_widths)
        self.skip = _create_projections(feature_widths[-2::-1], decoder_widths)
        self.blend = nn.ModuleList(
            create_conv_block(nn.Conv2d(width, width, 3, padding=1, bias=False)) for width in decoder_widths
        )
        self.logits = nn.Conv2d(decoder_widths[-1], out_channels, 1)
        self.supervision = SupervisionHeads(2, decoder_widths, out_channels, supervision_heads)

    def _encode_images(self, x: Tensor) -> list[Tensor]:
        """Return the features at strides 2 to 32 of ``x``, which is padded to a multiple of 32."""
        raise NotImplementedError

    def _decode_features(self, features: list[Tensor], height: int, width: int) -> Tensor:
        stages = [features.pop()]
        for reduce, skip, blend in zip(self.reduce, self.skip, self.blend):  # noqa: B905 (TorchScript has no strict)
            stages.append(blend(_upsample_features(reduce(stages[-1])) + skip(features.pop())))
        logits = _upsample_features(self.logits(stages[-1]).float().contiguous())
        return self.supervision(logits, stages)[..., :height, :width]

    def forward(self, x: Tensor) -> Tensor:
        return self._decode_features(self._encode_images(x), x.shape[2], x.shape[3])
