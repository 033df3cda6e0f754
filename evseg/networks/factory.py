"""The default network for a plan."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from monai.bundle import ConfigComponent
from torch import nn

from evseg.plan import Plan, PlanLike, parse_plan
from evseg.presets import PRESETS
from evseg.utils.errors import UserError

_MIN_DYNUNET_LEVELS = 3


def _get_default_arguments(plan: Plan) -> dict[str, Any]:
    preset = PRESETS[plan.preset]
    arguments: dict[str, dict[str, Any]] = {
        "resnet_unet": {"widths": [64, 128, 256, 512], "decoder_widths": list(preset.decoder_widths)},
        "convnext_unet": {
            "widths": [64, 128, 256, 512],
            "depths": [2, 2, 6, 2],
            "decoder_widths": list(preset.decoder_widths),
        },
        "dynunet": {"filters": list(preset.filters)},
        "convnet": {"widths": [64, 128, 256]},
    }
    return arguments[plan.architecture]


def _create_dynunet_config(plan: Plan, filters: Sequence[int]) -> dict[str, Any]:
    unit_stride = [1] * len(plan.patch)
    strides = [unit_stride, *plan.strides]
    strides += [unit_stride] * (_MIN_DYNUNET_LEVELS - len(strides))
    # An axis gets 3-wide kernels from the level before its first downsampling, which skips it in thick-slice data.
    kernel_sizes = [
        [3 if math.prod(axis_strides[: level + 2]) > 1 else 1 for axis_strides in zip(*strides, strict=True)]
        for level in range(len(strides))
    ]
    return {
        "_target_": "monai.networks.nets.DynUNet",
        "spatial_dims": len(plan.patch),
        "kernel_size": kernel_sizes,
        "strides": strides,
        "upsample_kernel_size": strides[1:],
        "filters": list(filters[: len(strides)]),
        "norm_name": "batch",
    }


def create_network_config(
    plan: PlanLike, *, extra_channels: int = 0, supervision_heads: int | None = None, **overrides: Any
) -> dict[str, Any]:
    """Return the ``network_def`` of ``plan.architecture``, with every width and stride explicit.

    Args:
        plan: provides the architecture, preset, channels, classes and strides.
        extra_channels: output channels after the class logits and the core logit of ``plan.instances``.
        supervision_heads: coarser decoder stages with a loss of their own; by default as in the preset.
        overrides: ``filters`` for a DynUNet, ``widths`` and ``decoder_widths`` for a ResNetUNet, also
            ``depths`` for a ConvNeXtUNet, or ``widths`` for a ConvNet.
    """
    plan = parse_plan(plan)
    defaults = _get_default_arguments(plan)
    for name in overrides.keys() - defaults.keys():
        raise UserError(
            f"network_def::{name} is not an argument of plan::architecture={plan.architecture!r}, "
            f"which accepts {' and '.join(defaults)}."
        )
    arguments = defaults | overrides
    if plan.architecture == "dynunet":
        config = _create_dynunet_config(plan, **arguments)
    elif plan.architecture == "convnet":
        config = {"_target_": "evseg.networks.ConvNet", **arguments}
    elif plan.architecture == "convnext_unet":
        config = {"_target_": "evseg.networks.ConvNeXtUNet", **arguments}
    elif plan.slice_axis is None:
        config = {"_target_": "evseg.networks.ResNetUNet", **arguments}
    else:
        config = {"_target_": "evseg.networks.SliceResNetUNet", "slice_axis": plan.slice_axis, **arguments}
    if supervision_heads is None:
        decoder_stage_count = len(config.get("decoder_widths") or config.get("upsample_kernel_size") or [None])
        supervision_heads = min(PRESETS[plan.preset].supervision_heads, decoder_stage_count - 1)
    if supervision_heads:
        config["supervision_heads"] = supervision_heads
        if plan.architecture == "dynunet":
            config["_target_"] = "evseg.networks.DeepSupervisionDynUNet"
    out_channels = len(plan.class_names) + plan.instances + extra_channels
    return config | {"in_channels": plan.channels, "out_channels": out_channels}


def build_network(plan: PlanLike, **arguments: Any) -> nn.Module:
    """Instantiate :func:`create_network_config`. A trained bundle stores that config instead of this call."""
    network: Any = ConfigComponent(create_network_config(plan, **arguments)).instantiate()
    return network
