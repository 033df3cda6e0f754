"""The logits of a large case, computed block by block, so that no array of pixels x classes exists."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Protocol

import torch
from torch import Tensor

Box = tuple[slice, ...]
"""A slice with an explicit start and stop for each spatial axis."""

BoxReader = Callable[[Box], Tensor]
"""Returns ``(1, channel, *spatial)`` values of a box. It is fastest if successive boxes advance along axis 0."""

MAX_TENSOR_LOGITS = 2**24
"""A case with more logits than this is streamed."""

_MAX_BLOCK_LOGITS = 2**21
"""An opinion needs many times the memory of its logits, so it is computed for blocks of at most this size."""


class BlockConsumer(Protocol):
    def add_block(self, box: Box, logits: Tensor) -> None: ...

    def finish(self) -> None: ...


def get_box_shape(box: Box) -> tuple[int, ...]:
    return tuple(axis.stop - axis.start for axis in box)


def create_full_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def crop_box(values: Tensor, box: Box, origin: Box | None = None) -> Tensor:
    """Return a view of ``box`` in the last axes of ``values``, which start at the start of ``origin``, or at 0."""
    if origin is not None:
        pairs = zip(box, origin, strict=True)
        box = tuple(slice(axis.start - outer.start, axis.stop - outer.start) for axis, outer in pairs)
    return values[(slice(None),) * (values.ndim - len(box)) + box]


def _split_axis(axis: slice, step: int) -> list[slice]:
    return [slice(start, min(start + step, axis.stop)) for start in range(axis.start, axis.stop, step)]


def _split_box(box: Box, max_pixels: int, axis_count: int) -> Iterator[Box]:
    """Yield parts of ``box``, split along its first ``axis_count`` axes to at most ``max_pixels`` where possible."""
    shape = get_box_shape(box)
    steps = [max(1, max_pixels // math.prod(shape[index + 1 :])) for index in range(axis_count)]
    return (part + box[axis_count:] for part in product(*map(_split_axis, box, steps)))


def _compute_taps(output: slice, source_size: int, size: int, antialias: bool) -> tuple[Tensor, Tensor]:
    """Return the ``(output index, tap)`` source indices and weights of torch's linear interpolation."""
    scale = source_size / size
    support = max(scale, 1) if antialias else 1
    centers = (torch.arange(output.start, output.stop, dtype=torch.float64)[:, None] + 0.5) * scale - 0.5
    indices = (centers - support).floor() + 1 + torch.arange(math.ceil(2 * support))
    weights = (1 - (indices - centers).abs() / support).clamp_min(0) * ((indices >= 0) & (indices < source_size))
    return indices.long().clamp(0, source_size - 1), (weights / weights.sum(1, keepdim=True)).float()


def resize_reader(read: BoxReader, source_shape: Sequence[int], shape: Sequence[int]) -> BoxReader:
    """Return a reader of what ``evseg.transforms.preprocessing.resize`` gives for the whole source."""
    antialias = len(shape) == 2 and shape[0] < source_shape[0]
    axes = [axis for axis, size in enumerate(shape) if size != source_shape[axis]]

    def read_resized(box: Box) -> Tensor:
        taps = {axis: _compute_taps(box[axis], source_shape[axis], shape[axis], antialias) for axis in axes}
        source_box = list(box)
        for axis, (indices, _) in taps.items():
            source_box[axis] = slice(int(indices.min()), int(indices.max()) + 1)
        values = read(tuple(source_box))
        for axis, (indices, weights) in taps.items():
            indices = (indices - source_box[axis].start).to(values.device)
            weights = weights.to(values.device).T.reshape(-1, len(indices), *[1] * (len(box) - axis - 1))
            resized = values.index_select(2 + axis, indices[:, 0]).mul_(weights[0])
            for tap in range(1, len(weights)):
                resized.addcmul_(values.index_select(2 + axis, indices[:, tap]), weights[tap])
            values = resized
        return values

    return read_resized


@dataclass(frozen=True)
class LogitStream:
    """Stands in for ``(1, channel, *spatial)`` logits. Each iteration runs the network, and yields boxes with logits.

    Attributes:
        shape: of the tensor that it stands in for.
        open_reader: returns a reader, whose buffers are freed with it.
        strip_count: the case is read along axis 0 in this many strips along axis 1, which bounds those buffers.
        consumers: they share the pass of :meth:`feed_consumers`.
    """

    shape: torch.Size
    open_reader: Callable[[], BoxReader]
    strip_count: int = 1
    consumers: list[BlockConsumer] = field(default_factory=list)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def resize(self, size: Sequence[int]) -> LogitStream:
        return LogitStream(
            torch.Size([*self.shape[:2], *size]),
            lambda: resize_reader(self.open_reader(), self.shape[2:], size),
            self.strip_count,
        )

    def __iter__(self) -> Iterator[tuple[Box, Tensor]]:
        first_axis, second_axis, *other_axes = create_full_box(self.shape[2:])
        max_pixels = _MAX_BLOCK_LOGITS // self.shape[1]
        for strip in _split_axis(second_axis, math.ceil(second_axis.stop / self.strip_count)):
            read = self.open_reader()
            for rows in _split_box((first_axis, strip, *other_axes), max_pixels, 1):
                logits = read(rows)
                for box in _split_box(rows, max_pixels, 2):
                    yield box, crop_box(logits, box, rows)

    def feed_consumers(self) -> None:
        if not self.consumers:
            return
        for box, logits in self:
            for consumer in self.consumers:
                consumer.add_block(box, logits)
        while self.consumers:
            self.consumers.pop(0).finish()

    def select_pixels(self, indices: Tensor) -> Tensor:
        """Return the ``(1, channel, n)`` logits at flat pixel ``indices``, on their device."""
        coordinates = torch.stack(torch.unravel_index(indices, self.shape[2:]))
        selected = torch.empty(*self.shape[:2], len(indices), device=indices.device)
        for box, logits in self:
            starts, stops = indices.new_tensor([(axis.start, axis.stop) for axis in box]).T[..., None]
            is_inside = ((coordinates >= starts) & (coordinates < stops)).all(0)
            selected[..., is_inside] = logits[(..., *(coordinates[:, is_inside] - starts))].to(indices.device)
        return selected


Logits = Tensor | LogitStream


def iterate_blocks(logits: Logits) -> Iterator[tuple[Box, Tensor]]:
    """Yield boxes that partition the spatial axes, each with its logits."""
    if isinstance(logits, LogitStream):
        return iter(logits)
    boxes = _split_box(create_full_box(logits.shape[2:]), _MAX_BLOCK_LOGITS // logits.shape[1], logits.ndim - 2)
    return ((box, crop_box(logits, box)) for box in boxes)


class MapAssembler(dict[str, Tensor]):
    """The ``(1, 1, *shape)`` maps of a case by name, assembled from its blocks."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)

    def write_blocks(self, box: Box, **blocks: Tensor | None) -> None:
        for name, block in blocks.items():
            if block is None:
                continue
            if block.shape[2:] == self.shape:
                self[name] = block
                continue
            if name not in self:
                self[name] = block.new_empty(1, 1, *self.shape)
            crop_box(self[name], box).copy_(block)


def narrow_class_indices(indices: Tensor, class_count: int) -> Tensor:
    """Return int64 ``indices`` in a smaller dtype."""
    return indices.to(torch.uint8 if class_count <= 2**8 else torch.int32)
