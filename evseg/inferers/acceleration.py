"""Faster copies of trained networks, for inference on a CPU."""

from __future__ import annotations

from copy import deepcopy
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear
from torch.nn.utils import fuse_conv_bn_eval

from evseg.networks.convnext import ConvNeXtBlock
from evseg.networks.convnext_unet import ConvNeXtUNet
from evseg.networks.resnet_unet import ResNetUNet
from evseg.networks.winograd import convolve_images, transform_kernels

_MIN_CHANNELS = 128
_MIN_PIXELS = 64
_MAX_INPUT_VALUES = 3 * 2**20
"""Outside these limits, the transforms' memory traffic costs more than the multiplications that are saved."""


class WinogradConv2d(nn.Module):
    """Equals a 3 x 3 ``convolution`` with a stride and a padding of 1, whose weights no longer change."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.convolution = convolution

    @cached_property
    def _kernels(self) -> Tensor:
        return transform_kernels(self.convolution.weight.detach())

    def forward(self, x: Tensor) -> Tensor:
        is_faster = x[:, 0].numel() >= _MIN_PIXELS and x.numel() <= _MAX_INPUT_VALUES
        if not is_faster or torch.is_autocast_enabled("cpu"):
            return self.convolution(x)
        return convolve_images(x, self._kernels, self.convolution.bias)


class _InferenceBlock(nn.Module):
    """Equals a ConvNeXt ``block``. Its layer scale is in the weights, and its MLP is two matrix products."""

    def __init__(self, block: ConvNeXtBlock) -> None:
        super().__init__()
        self.conv_dw, self.norm = block.conv_dw, block.norm
        mlp: Any = block.mlp
        mlp.fc2.weight.mul_(block.gamma[:, None, None, None])
        mlp.fc2.bias.mul_(block.gamma)
        self.mlp: Any = mlp

    def forward(self, x: Tensor) -> Tensor:
        pixels = self.norm(self.conv_dw(x)).permute(0, 2, 3, 1)
        hidden = gelu(linear(pixels, self.mlp.fc1.weight.flatten(1), self.mlp.fc1.bias))
        return x + linear(hidden, self.mlp.fc2.weight.flatten(1), self.mlp.fc2.bias).permute(0, 3, 1, 2)


def _fold_batch_norms(network: nn.Module) -> None:
    """In these U-Nets, a batch norm that is registered after a convolution is applied to that convolution's output."""
    for parent in list(network.modules()):
        for (name, layer), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(layer, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, name, fuse_conv_bn_eval(layer, norm))
                setattr(parent, norm_name, nn.Identity())


def _is_winograd_applicable(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Conv2d) or layer.in_channels < _MIN_CHANNELS:
        return False
    return (layer.kernel_size, layer.stride, layer.padding) == ((3, 3), (1, 1), (1, 1))


def accelerate_network(network: nn.Module) -> nn.Module:
    """Return a faster copy of a trained ResNet or ConvNeXt U-Net on the CPU, or any other ``network`` itself."""
    if type(network) not in (ResNetUNet, ConvNeXtUNet) or not next(network.parameters()).is_cpu:
        return network
    accelerated = deepcopy(network).requires_grad_(False)
    _fold_batch_norms(accelerated)
    for parent in list(accelerated.modules()):
        for name, layer in list(parent.named_children()):
            if _is_winograd_applicable(layer):
                setattr(parent, name, WinogradConv2d(layer))  # type: ignore[arg-type]
            elif isinstance(layer, ConvNeXtBlock):
                setattr(parent, name, _InferenceBlock(layer))
    return accelerated.eval()
