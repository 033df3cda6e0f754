"""The form in which an engine passes its output to handlers: batched, decollated or streamed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from monai.data import decollate_batch
from monai.handlers import MLFlowHandler, TensorBoardStatsHandler
from monai.transforms import Compose
from torch import Tensor

_LOGGING_HANDLERS = (MLFlowHandler, TensorBoardStatsHandler)


def _list_consumers(engine_arguments: Mapping[str, Any]) -> list[Any]:
    consumers: list[Any] = []
    for name in ("train_handlers", "val_handlers"):
        consumers += engine_arguments.get(name) or ()
    for name in ("key_train_metric", "key_val_metric", "additional_metrics"):
        consumers += (engine_arguments.get(name) or {}).values()
    return consumers


def accepts_streams(engine_arguments: Mapping[str, Any]) -> bool:
    """Return whether everything that could read an engine's ``pred`` accepts a :class:`LogitStream`."""
    consumers = _list_consumers(engine_arguments)
    postprocessing = engine_arguments.get("postprocessing")
    if postprocessing is not None:
        consumers += postprocessing.transforms[:1] if isinstance(postprocessing, Compose) else [postprocessing]
    # An ignite metric returns a function for any unknown attribute.
    return all(
        getattr(consumer, "accepts_streams", None) is True or type(consumer) in _LOGGING_HANDLERS
        for consumer in consumers
    )


def requires_decollation(engine_arguments: Mapping[str, Any]) -> bool:
    """Return whether an engine has a transform, metric or handler that expects MONAI's list of dictionaries."""
    consumers = _list_consumers(engine_arguments)
    has_monai_consumer = any(type(consumer).__module__.startswith("monai.") for consumer in consumers)
    return has_monai_consumer or engine_arguments.get("postprocessing") is not None


def decollate(batch: Any, batch_size: int) -> list[Any]:
    """Like MONAI's ``decollate_batch``, which rejects lists of objects such as scans."""
    if isinstance(batch, dict):
        columns = {key: decollate(value, batch_size) for key, value in batch.items()}
        return [{key: column[index] for key, column in columns.items()} for index in range(batch_size)]
    if isinstance(batch, Tensor) and batch.ndim:
        return decollate_batch(batch)
    return batch if isinstance(batch, list) and len(batch) == batch_size else [batch] * batch_size
