"""Collectives for runs under ``torchrun``. In a single process, each is a no-op."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from evseg.utils.errors import UserError

T = TypeVar("T")

PROCESS_GROUP_TIMEOUT = timedelta(hours=12)
"""One rank may wait for another rank's whole slides."""

_is_isolated = False
"""Whether this rank currently works as a single process, within :func:`map_on_ranks`."""


def _is_initialized() -> bool:
    return not _is_isolated and dist.is_available() and dist.is_initialized()


def _destroy_process_group() -> None:
    """A backend thread that outlives the interpreter aborts the process after a successful run."""
    if dist.is_initialized():
        dist.destroy_process_group()


def init_distributed(device: torch.device) -> None:
    """Select the CUDA device and, under ``torchrun``, initialize the process group."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PROCESS_GROUP_TIMEOUT)
        atexit.register(_destroy_process_group)


def get_rank() -> int:
    return dist.get_rank() if _is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if _is_initialized() else 1


def shard(items: Sequence[T]) -> Sequence[T]:
    """Return this rank's items. Shards are not padded, so no item is counted twice."""
    return items[get_rank() :: get_world_size()]


def all_gather_object(value: T) -> list[T]:
    """Return every rank's ``value``, in rank order."""
    if not _is_initialized():
        return [value]
    values: list[Any] = [None] * get_world_size()
    dist.all_gather_object(values, value)
    return values


def gather_shards(local_items: Sequence[T]) -> list[T]:
    """Invert :func:`shard`: return the items of all ranks, in their original order."""
    shards = all_gather_object(local_items)
    longest = max(map(len, shards))
    return [items[index] for index in range(longest) for items in shards if index < len(items)]


def run_on_rank_zero(function: Callable[[], T]) -> T:
    """Call ``function`` on rank 0, and broadcast its result or its :class:`UserError` to every rank."""
    result: Any = None
    try:
        if get_rank() == 0:
            result = function()
    except UserError as error:
        result = error
    result = all_gather_object(result)[0]
    if isinstance(result, UserError):
        raise result
    return result


def map_on_ranks(function: Callable[[T], None], items: Sequence[T]) -> None:
    """Call ``function`` on each item, on one rank that works as a single process, and wait for all ranks."""
    global _is_isolated
    local_items = shard(items)
    local_error = None
    _is_isolated = True
    try:
        for item in local_items:
            function(item)
    except UserError as error:
        local_error = error
    finally:
        _is_isolated = False
    for rank_error in filter(None, all_gather_object(local_error)):
        raise rank_error
