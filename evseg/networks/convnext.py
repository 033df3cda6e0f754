"""The ConvNeXt encoder (Liu et al., CVPR 2022), with the parameter names of timm's ImageNet weights."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

_EXPANSION = 4
_EPSILON = 1e-6
_INITIAL_LAYER_SCALE = 1e-6


class _ChannelNorm(nn.LayerNorm):
    """Normalizes the channels of each pixel. In channels-last format, neither permutation copies."""

    def forward(self, x: Tensor) -> Tensor:
        pixels = x.permute(0, 2, 3, 1)
        return layer_norm(pixels, self.normalized_shape, self.weight, self.bias, self.eps).permute(0, 3, 1, 2)


class ConvNeXtBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden_width = _EXPANSION * width
        self.conv_dw = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = _ChannelNorm(width, _EPSILON)
        self.mlp = nn.Sequential(
            OrderedDict(fc1=nn.Conv2d(width, hidden_width, 1), act=nn.GELU(), fc2=nn.Conv2d(hidden_width, width, 1))
        )
        self.gamma = nn.Parameter(torch.full((width,), _INITIAL_LAYER_SCALE))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mlp(self.norm(self.conv_dw(x))) * self.gamma[:, None, None]


class ConvNeXtEncoder(nn.Module):
    """A ``stem`` of stride 4, and ``stages`` whose outputs have strides 4 to 32. The caller applies them in order.

    Args:
        in_channels: number of image channels.
        widths: the channel count of each stage.
        depths: the block count of each stage.
    """

    def __init__(self, in_channels: int, widths: Sequence[int], depths: Sequence[int]) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(in_channels, widths[0], 4, stride=4), _ChannelNorm(widths[0], _EPSILON))
        self.stages = nn.ModuleList()
        for index, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            layers: OrderedDict[str, nn.Module] = OrderedDict()
            if index:
                in_width = widths[index - 1]
                layers["downsample"] = nn.Sequential(_ChannelNorm(in_width, _EPSILON), nn.Conv2d(in_width, width, 2, 2))
            layers["blocks"] = nn.Sequential(*(ConvNeXtBlock(width) for _ in range(depth)))
            self.stages.append(nn.Sequential(layers))
