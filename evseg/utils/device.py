"""Device selection, precision and memory format."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from evseg.utils.errors import UserError, check_choice

_MEMORY_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_MIN_SAFE_CHANNELS = 16


def resolve_device(name: str | torch.device = "auto") -> torch.device:
    """Return the named device. ``auto`` is this rank's GPU if CUDA is available, and the CPU otherwise."""
    if name in ("auto", "cuda") and torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    device_type, _, index = str("cpu" if name == "auto" else name).partition(":")
    check_choice("device", device_type, ("auto", "cpu", "cuda"))
    if device_type == "cuda" and not (index.isdigit() and int(index) < torch.cuda.device_count()):
        raise UserError(f"device={str(name)!r} is not available. Use --device cpu, or install a CUDA build of torch.")
    return torch.device("cpu" if device_type != "cuda" else name)


def supports_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware has bfloat16 instructions. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """With TF32, cuDNN rounds a convolution's inputs to a 10-bit mantissa."""
    previous = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = previous


@contextmanager
def autocast_context(device: torch.device, precision: str) -> Iterator[None]:
    """Set the precision of a forward pass. ``auto`` is bfloat16 where the hardware supports it."""
    with (
        _disable_tf32() if device.type == "cuda" and precision == "float32" else nullcontext(),
        torch.autocast(device.type, torch.bfloat16, enabled=precision == "auto" and supports_bfloat16(device)),
    ):
        yield


def to_channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=_MEMORY_FORMATS.get(tensor.ndim, torch.contiguous_format))


def _triggers_onednn_overflow(layer: nn.Module) -> bool:
    """In channels-last format, oneDNN overflows a buffer in the gradient of a narrow, strided 1 x 1 convolution."""
    if not isinstance(layer, nn.Conv2d | nn.Conv3d):
        return False
    return layer.in_channels < _MIN_SAFE_CHANNELS and max(layer.kernel_size) == 1 and max(layer.stride) > 1


def _make_input_contiguous(_: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (inputs[0].contiguous(),)


def move_to_device(network: nn.Module, device: torch.device | str) -> nn.Module:
    """Move ``network`` to ``device``, with its convolution weights in channels-last format."""
    for parameter in network.to(device).parameters():
        parameter.data = to_channels_last(parameter.data)
    if torch.device(device).type == "cpu":
        for layer in filter(_triggers_onednn_overflow, network.modules()):
            layer.register_forward_pre_hook(_make_input_contiguous)
    return network
