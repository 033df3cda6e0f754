"""A small residual classifier that trains quickly on a CPU."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from evseg.networks.encoder_unet import create_conv_block
from evseg.networks.winograd import TrainableWinogradConv2d


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.block = create_conv_block(TrainableWinogradConv2d(channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.block(x)


class ConvNet(nn.Module):
    """Maps ``(batch, in_channels, H, W)`` to logits ``(batch, out_channels)``.

    Args:
        in_channels: number of image channels.
        out_channels: number of classes.
        widths: channel count of each stage. Each stage halves the resolution, the first with a strided convolution.
    """

    def __init__(self, *, in_channels: int, out_channels: int, widths: Sequence[int] = (64, 128, 256)) -> None:
        super().__init__()
        stem = nn.Conv2d(in_channels, widths[0], 4, stride=2, padding=1, bias=False)
        self.features = nn.Sequential(stem, nn.BatchNorm2d(widths[0]), nn.ReLU(inplace=True), _ResidualBlock(widths[0]))
        for in_width, out_width in pairwise(widths):
            self.features.append(nn.MaxPool2d(2, ceil_mode=True))
            self.features.append(create_conv_block(TrainableWinogradConv2d(in_width, out_width)))
            self.features.append(_ResidualBlock(out_width))
        self.logits = nn.Linear(widths[-1], out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.logits(self.features(x).mean((2, 3)))
