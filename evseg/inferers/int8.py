"""An onnxruntime back end with static int8 quantization: weights per channel, activations per tensor."""

from __future__ import annotations

import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from evseg.networks.features import hook_layers
from evseg.utils.errors import require_extra

_INPUT_NAME = "image"
_QUANTIZED_OPERATORS = ("Conv", "Add", "Relu", "MaxPool")


class _FeatureOutputs(nn.Module):
    """Returns the logits, and the output of each of ``layers`` with its channels last, as int8 kernels hold it."""

    def __init__(self, network: nn.Module, layers: Sequence[str]) -> None:
        super().__init__()
        self.network = network
        self.layers = layers

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        features: dict[str, Tensor] = {}
        with hook_layers(self.network, self.layers, features.__setitem__):
            logits = self.network(image)
        return (logits, *(features[name].movedim(1, -1) for name in self.layers))


class _WindowReader:
    """onnxruntime's ``CalibrationDataReader``."""

    def __init__(self, windows: Sequence[Tensor]) -> None:
        self._inputs: Iterator[dict[str, Any]] = ({_INPUT_NAME: window.contiguous().numpy()} for window in windows)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._inputs, None)


@contextmanager
def _silence_libraries() -> Iterator[None]:
    """The exporter and the quantizer log advice to developers, which does not apply to these graphs."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        logging.disable(previous_level)


@_silence_libraries()
def quantize_network(network: nn.Module, windows: Sequence[Tensor], layers: Sequence[str] = ()) -> bytes:
    """Return the serialized int8 graph of a trained network.

    Args:
        network: returns one tensor of logits.
        windows: ``(batch, channel, *spatial)`` inputs on the CPU, which set the range of each activation.
        layers: submodules whose outputs the graph also returns.
    """
    with require_extra("onnx"):
        import onnxscript  # noqa: F401
        from onnxruntime import quantization

    example = windows[0][:1].contiguous().repeat_interleave(2, 0)
    dynamic_axes = [0, *range(2, example.ndim)] if getattr(network, "accepts_any_size", False) else [0]
    program = torch.onnx.export(
        _FeatureOutputs(deepcopy(network).cpu(), layers).eval(),
        (example,),
        input_names=[_INPUT_NAME],
        output_names=["<logits>", *layers],
        dynamic_shapes=(dict.fromkeys(dynamic_axes, torch.export.Dim.DYNAMIC),),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    graph = program.model_proto
    for node in graph.graph.node:
        node.ClearField("metadata_props")  # stack traces, with the paths of this machine
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.onnx"
        quantization.quantize_static(
            graph,
            path,
            _WindowReader(windows),
            per_channel=True,
            reduce_range=True,  # 8-bit weights overflow the 16-bit sums of CPUs without VNNI
            activation_type=quantization.QuantType.QUInt8,
            op_types_to_quantize=list(_QUANTIZED_OPERATORS),
        )
        return path.read_bytes()


class Int8Network(nn.Module):
    """Runs a :func:`quantize_network` graph on the CPU. Forward hooks on its ``layers`` work as in the original."""

    def __init__(self, graph: bytes, accepts_any_size: bool) -> None:
        super().__init__()
        with require_extra("onnx"):
            import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # torch's threads run between the calls
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._layers = {output.name: nn.Identity() for output in self._session.get_outputs()[1:]}
        self.accepts_any_size = accepts_any_size
        self.device_marker = nn.Parameter(torch.empty(0))  # callers read a network's device from a parameter
        self.eval()

    def get_submodule(self, target: str) -> nn.Module:
        return self._layers[target]

    def forward(self, images: Tensor) -> Tensor:
        logits, *features = self._session.run(None, {_INPUT_NAME: images.contiguous().numpy()})
        for layer, values in zip(self._layers.values(), features, strict=True):
            layer(torch.from_numpy(values).movedim(-1, 1))
        return torch.from_numpy(logits)
