"""A 2D U-Net whose encoder is MONAI's ResNet-18, configured to be compatible with ImageNet weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from monai.networks.nets.resnet import ResNet
from torch import Tensor, nn

from evseg.networks.encoder_unet import STAGE_COUNT, EncoderUNet, check_widths, pad_reflect_to_multiple


class ResNetUNet(EncoderUNet):
    """An :class:`EncoderUNet` with a ResNet-18.

    Args:
        in_channels: number of image channels.
        out_channels: number of classes, plus any auxiliary outputs.
        widths: the encoder's channel counts at strides 4 to 32. Pretrained weights require the default.
        decoder_widths: the decoder's channel counts at strides 16 to 2.
        supervision_heads: the number of coarser decoder stages that also predict in training.
    """

    def __init__(
        self,
        *,
        in_channels: int,
        out_channels: int,
        widths: Sequence[int] = (64, 128, 256, 512),
        decoder_widths: Sequence[int] = (128, 64, 32, 16),
        supervision_heads: int = 0,
    ) -> None:
        check_widths(widths, decoder_widths)
        encoder = ResNet(
            block="basic",
            layers=[2, 2, 2, 2],
            block_inplanes=list(widths),
            spatial_dims=2,
            n_input_channels=in_channels,
            conv1_t_stride=2,
            feed_forward=False,
            bias_downsample=False,
        )
        super().__init__(encoder, (widths[0], *widths), out_channels, decoder_widths, supervision_heads)

    def _encode_images(self, x: Tensor) -> list[Tensor]:
        x = pad_reflect_to_multiple(x, self.total_stride)
        features = [self.encoder.act(self.encoder.bn1(self.encoder.conv1(x)))]
        features.append(self.encoder.layer1(self.encoder.maxpool(features[-1])))
        features.append(self.encoder.layer2(features[-1]))
        features.append(self.encoder.layer3(features[-1]))
        features.append(self.encoder.layer4(features[-1]))
        return features


class SliceResNetUNet(ResNetUNet):
    """Applies a :class:`ResNetUNet`, whose arguments it accepts, to each slice of ``(batch, in_channels, i, j, k)``.

    Args:
        slice_axis: the spatial axis along which the slices are stacked, from 0 to 2.
    """

    def __init__(self, *, slice_axis: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.slice_axis = slice_axis
        # These receive each encoder stage's features as a volume, for the forward hooks that compute novelty.
        self.stages = nn.ModuleList(nn.Identity() for _ in range(STAGE_COUNT + 1))

    def _stack_slices(self, slices: Tensor, batch_size: int) -> Tensor:
        return slices.unflatten(0, (batch_size, -1)).movedim(1, self.slice_axis - 3)

    def forward(self, x: Tensor) -> Tensor:
        slices = x.movedim(2 + self.slice_axis, 1).flatten(0, 1)
        features = self._encode_images(slices)
        for index, stage in enumerate(self.stages):
            stage(self._stack_slices(features[index], x.shape[0]))
        return self._stack_slices(self._decode_features(features, slices.shape[2], slices.shape[3]), x.shape[0])
