"""A 2D U-Net with a ConvNeXt encoder."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from evseg.networks.convnext import ConvNeXtEncoder
from evseg.networks.encoder_unet import EncoderUNet, check_widths, pad_reflect_to_multiple

_DETAIL_WIDTH = 16


class ConvNeXtUNet(EncoderUNet):
    """An :class:`EncoderUNet` with a ConvNeXt. The defaults are those of ``timm/convnext_pico.d1_in1k``.

    Args:
        in_channels: number of image channels.
        out_channels: number of classes, plus any auxiliary outputs.
        widths: the encoder's channel counts at strides 4 to 32.
        depths: the encoder's block counts at those strides.
        decoder_widths: the decoder's channel counts at strides 16 to 2.
        supervision_heads: the number of coarser decoder stages that also predict in training.
    """

    def __init__(
        self,
        *,
        in_channels: int,
        out_channels: int,
        widths: Sequence[int] = (64, 128, 256, 512),
        depths: Sequence[int] = (2, 2, 6, 2),
        decoder_widths: Sequence[int] = (128, 64, 32, 16),
        supervision_heads: int = 0,
    ) -> None:
        check_widths(widths, decoder_widths)
        encoder = ConvNeXtEncoder(in_channels, widths, depths)
        super().__init__(encoder, (_DETAIL_WIDTH, *widths), out_channels, decoder_widths, supervision_heads)
        # The encoder has no features at stride 2.
        detail = nn.Conv2d(in_channels, _DETAIL_WIDTH, 4, stride=2, padding=1, bias=False)
        self.detail = nn.Sequential(detail, nn.BatchNorm2d(_DETAIL_WIDTH), nn.ReLU(inplace=True))
        # The magnitude of a stage's output differs by orders between channels.
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for width in widths)

    def _encode_images(self, x: Tensor) -> list[Tensor]:
        x = pad_reflect_to_multiple(x, self.total_stride)
        features = [self.detail(x)]
        x = self.encoder.stem(x)
        for stage, norm in zip(self.encoder.stages, self.norms):  # noqa: B905 (TorchScript has no strict)
            x = stage(x)
            features.append(norm(x))
        return features
