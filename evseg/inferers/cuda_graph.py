"""CUDA graphs for training. A small network's kernels take longer to launch than to run."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Callable
from typing import Any

import torch
from monai.inferers import Inferer
from torch import Tensor, nn


class _ForwardPass(nn.Module):
    def __init__(self, inferer: Inferer, network: nn.Module) -> None:
        super().__init__()
        self.inferer = inferer
        self.network = network

    def forward(self, inputs: Tensor) -> Tensor:
        return self.inferer(inputs, self.network)


class CudaGraphInferer(Inferer):
    """Captures a network's forward and backward pass on the first batch, and replays them for later batches.

    The batch shape must be constant. The network's Python code runs only during the capture.
    """

    def __init__(self, inferer: Inferer) -> None:
        self.inferer = inferer
        self._graphed_forward: Callable[[Tensor], Tensor] | None = None

    def _capture_graph(self, inputs: Tensor, network: nn.Module) -> Callable[[Tensor], Tensor]:
        # torch captures on a side stream, and then warns that gradients are accumulated on that stream.
        warnings.filterwarnings("ignore", "The AccumulateGrad node's stream does not match")
        gc.collect()  # a previous run's graph must not be freed during the capture
        saved_buffers = [buffer.clone() for buffer in network.buffers()]
        graphed_forward: Any = torch.cuda.make_graphed_callables(
            _ForwardPass(self.inferer, network), (inputs.clone(),), allow_unused_input=True
        )
        for buffer, saved in zip(network.buffers(), saved_buffers, strict=True):
            buffer.copy_(saved)  # warm-up passes must not update the batch-norm statistics
        return graphed_forward

    def __call__(self, inputs: Tensor, network: Any, *args: Any, **kwargs: Any) -> Tensor:
        if self._graphed_forward is None:
            self._graphed_forward = self._capture_graph(inputs, network)
        return self._graphed_forward(inputs)
