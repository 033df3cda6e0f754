"""Networks that return one tensor of logits, and the heads that convert logits to opinions."""

from importlib import import_module
from typing import Any

from evseg.networks.convnet import ConvNet
from evseg.networks.convnext_unet import ConvNeXtUNet
from evseg.networks.deep_supervision import DeepSupervisionDynUNet
from evseg.networks.factory import build_network
from evseg.networks.heads import EvidentialHead, SoftmaxHead
from evseg.networks.resnet_unet import ResNetUNet, SliceResNetUNet

__all__ = [
    "ConvNeXtUNet",
    "ConvNet",
    "DeepSupervisionDynUNet",
    "EvidentialHead",
    "ResNetUNet",
    "SliceResNetUNet",
    "SoftmaxHead",
    "build_network",
]


def __getattr__(name: str) -> Any:
    """``ckpt_export`` and ``verify_net_in_out`` build a stored ``network_def`` without migrating its config."""
    if name.endswith("_network") and (builder := import_module("evseg.bundle.migrate").NETWORK_BUILDERS.get(name)):
        return builder
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
