"""Access to the intermediate features of any convolutional network, through forward hooks."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Stride = tuple[int, ...]

_MIN_FEATURE_CHANNELS = 4


@contextmanager
def hook_layers(network: nn.Module, names: Iterable[str], callback: Callable[[str, Any], None]) -> Iterator[None]:
    """Call ``callback(name, output)`` after each named submodule's forward pass, within the block."""

    def invoke_callback(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        callback(name, output)

    handles = [network.get_submodule(name).register_forward_hook(partial(invoke_callback, name)) for name in names]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


@torch.no_grad()
def find_encoder_stages(network: nn.Module, images: Tensor) -> dict[str, Stride]:
    """Return the last submodule at each resolution of the encoder, with its stride, from shallow to deep.

    The encoder ends where the resolution first increases. ``images`` is an example ``(batch, channel, *spatial)``.
    """
    outputs: list[tuple[str, Stride]] = []

    def record_output(name: str, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim == images.ndim and output.shape[1] >= _MIN_FEATURE_CHANNELS:
            sizes = zip(images.shape[2:], output.shape[2:], strict=True)
            outputs.append((name, tuple(2 ** max(0, round(math.log2(size / reduced))) for size, reduced in sizes)))

    names = [
        name for name, module in network.named_modules() if name and not isinstance(module, torch.jit.ScriptModule)
    ]
    with hook_layers(network, names, record_output):
        network(images)
    call_counts = Counter(name for name, _ in outputs)
    stages: dict[Stride, str] = {}
    for name, stride in outputs:
        if stages and math.prod(stride) < max(map(math.prod, stages)):
            break
        if call_counts[name] == 1:
            stages[stride] = name
    return {name: stride for stride, name in stages.items()}
