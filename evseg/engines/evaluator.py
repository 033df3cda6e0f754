"""MONAI's supervised evaluator: the one forward path of validation, calibration, evaluation and inference."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import IterationEvents, SupervisedEvaluator
from torch import Tensor, nn

from evseg.data.loaders import Batch
from evseg.engines.decollation import accepts_streams, decollate, requires_decollation
from evseg.inferers.sliding_window import FlipSlidingWindowInferer
from evseg.logit_stream import Logits, LogitStream
from evseg.transforms.postprocessing import resize_logits


class Evaluator(SupervisedEvaluator):
    """Accepts the arguments of ``SupervisedEvaluator``.

    If a batch has a ``label``, the logits in ``state.output["pred"]`` are resampled to its resolution. Batches are
    decollated only for a ``postprocessing``, or for a handler or metric of MONAI.

    For a large case, ``pred`` is a :class:`LogitStream` if every handler and metric passed here, and the first
    transform of ``postprocessing``, has ``accepts_streams = True``.
    """

    def __init__(
        self, device: torch.device | str, val_data_loader: Iterable[Any], network: nn.Module, **kwargs: Any
    ) -> None:
        self._is_postprocessing_enabled = True
        defaults: dict[str, Any] = {"non_blocking": True, "decollate": requires_decollation(kwargs)}
        can_stream = accepts_streams(kwargs)
        handlers = kwargs.pop("val_handlers", None) or ()
        super().__init__(torch.device(device), val_data_loader, network, **defaults | kwargs)
        self.logger.disabled = True  # ignite would log each exception before raising it
        self.add_event_handler(IterationEvents.FORWARD_COMPLETED, self._resize_logits_to_label)
        self._register_handlers(handlers)
        self.is_streaming_enabled = can_stream

    def _register_decollate(self) -> None:
        @self.on(IterationEvents.MODEL_COMPLETED)
        def decollate_state() -> None:
            batch_size = len(self.state.output["image"])
            self.state.batch = decollate(self.state.batch, batch_size)
            self.state.output = decollate(self.state.output, batch_size)

    def _resize_logits_to_label(self) -> None:
        logits, label = self.state.output["pred"], self.state.output["label"]
        if label is not None and "image_inverse" in self.state.batch:
            self.state.output["pred"] = self.state.batch["image_inverse"][0](logits)
        elif label is not None and logits.ndim > 2:
            self.state.output["pred"] = resize_logits(logits, tuple(label.shape[2 - logits.ndim :]))

    def _infer_or_stream(self, inferer: FlipSlidingWindowInferer, inputs: Tensor, network: nn.Module) -> Logits:
        label, scans = self.state.output["label"], self.state.batch.get("image_scan")
        # A slide's blocks have neither, and an external bundle's inverse transform requires a tensor.
        if (label is None and not scans) or "image_inverse" in self.state.batch:
            return inferer(inputs, network)
        pixel_count = scans[0].pixels[0].size if label is None else label.shape[2 - inputs.ndim :].numel()
        return inferer.create_stream(inputs, network, pixel_count) or inferer(inputs, network)

    def _iteration(self, engine: SupervisedEvaluator, batchdata: Any) -> dict[str, Any]:
        inferer = self.inferer
        if self.is_streaming_enabled and type(inferer) is FlipSlidingWindowInferer and isinstance(batchdata, dict):
            self.inferer = partial(self._infer_or_stream, inferer)  # type: ignore[assignment]
        try:
            return super()._iteration(engine, batchdata)
        finally:
            self.inferer = inferer

    def fire_event(self, event_name: Any) -> None:
        if self._is_postprocessing_enabled or event_name != IterationEvents.MODEL_COMPLETED:
            super().fire_event(event_name)
        if event_name == IterationEvents.FORWARD_COMPLETED and isinstance(self.state.output["pred"], LogitStream):
            self.state.output["pred"].feed_consumers()

    def predict(self, batch: Batch, postprocess: bool = True) -> Any:
        """Run one iteration outside :meth:`run`, and return its output.

        Without ``postprocess``, the output is the batched dictionary with logits under ``pred``.
        """
        self.state.batch = batch
        self._is_postprocessing_enabled = postprocess
        try:
            return self._iteration(self, batch)
        finally:
            self._is_postprocessing_enabled = True

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        if self.state.epoch_length != 0:
            super().run(global_epoch)
            return
        # A rank without cases must still take part in the collectives that merge the results.
        for event in (Events.STARTED, Events.EPOCH_STARTED, Events.EPOCH_COMPLETED, Events.COMPLETED):
            self.fire_event(event)


def predict_logits(
    batches: Iterable[Batch], network: nn.Module, inferer: Callable[..., Tensor], stream: bool = False
) -> Iterator[tuple[Any, Tensor]]:
    """Yield the logits and the label of each batch. With ``stream``, a large case's logits are a ``LogitStream``."""
    device = next(network.parameters()).device
    evaluator = Evaluator(device, (), network, inferer=inferer)
    evaluator.is_streaming_enabled = stream
    for batch in batches:
        output = evaluator.predict(batch)
        yield output["pred"], output["label"]


stream_logits = partial(predict_logits, stream=True)
