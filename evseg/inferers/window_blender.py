"""MONAI's blended sliding windows for one box at a time, with a buffer that is one window deep."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import torch
from monai.data.utils import compute_importance_map, dense_patch_slices
from torch import Tensor
from torch.nn.functional import pad

from evseg.logit_stream import Box, create_full_box, crop_box, get_box_shape

MAX_BATCH_PIXELS = 2**19
"""Windows and flipped views are batched up to this many pixels."""

WINDOW_OVERLAP = 0.25


class _Window(NamedTuple):
    """``box`` is in the image's axes, and ``view_box`` in those of the image flipped along ``flip_axes``."""

    box: Box
    view_box: Box
    flip_axes: tuple[int, ...]


def _intersect_boxes(first: Box, second: Box) -> Box:
    pairs = zip(first, second, strict=True)
    return tuple(slice(max(left.start, right.start), min(left.stop, right.stop)) for left, right in pairs)


def _is_overlapping(first: Box, second: Box) -> bool:
    return min(get_box_shape(_intersect_boxes(first, second))) > 0


class WindowBlender:
    """Reads the sum, over flipped views, of what ``sliding_window_inference`` gives with Gaussian weights.

    Successive boxes must advance along axis 0, and be equal along the other axes. A window runs when a box first
    reaches it, and the rows before the current box are freed.

    Args:
        image: ``(1, channel, *spatial)``.
        predict: returns the logits of a batch of windows.
        window_size: an axis of ``image`` that is shorter is padded by replication.
        views: the tensor axes along which each view is flipped.
    """

    def __init__(
        self,
        image: Tensor,
        predict: Callable[[Tensor], Tensor],
        window_size: Sequence[int],
        views: Sequence[tuple[int, ...]],
    ) -> None:
        self._image = image
        self._predict = predict
        self._views = views
        self._batch_size = max(1, MAX_BATCH_PIXELS // math.prod(window_size))
        self._axis_slices = []
        self._padding: list[int] = []
        unpadded_box = []
        for size, length in zip(image.shape[2:], window_size, strict=True):
            step = max(1, int(length * (1 - WINDOW_OVERLAP)))
            self._axis_slices.append([axis for (axis,) in dense_patch_slices([size], [length], [step])])
            excess = max(length - size, 0)
            self._padding = [excess // 2, excess - excess // 2, *self._padding]
            unpadded_box.append(slice(excess // 2, excess // 2 + length - excess))
        self._unpadded_box = tuple(unpadded_box)
        importance = compute_importance_map(tuple(window_size), "gaussian", device=image.device)
        self._importance = crop_box(importance, self._unpadded_box)
        self._pending_windows: deque[_Window] | None = None
        self._rows: dict[int, Tensor] = {}

    def _list_windows(self, strip: Box) -> deque[_Window]:
        windows = []
        for view_box, flip_axes in product(product(*self._axis_slices), self._views):
            box = tuple(
                slice(size - axis.stop, size - axis.start) if index in flip_axes else axis
                for index, (axis, size) in enumerate(zip(view_box, self._image.shape[2:], strict=True), 2)
            )
            if _is_overlapping(box, strip):
                windows.append(_Window(box, view_box, flip_axes))
        return deque(sorted(windows, key=lambda window: window.box[0].start))

    def _compute_weights(self, view_box: Box) -> Tensor:
        """Return a window's importance, divided by the summed importance of all windows of its view."""
        neighbours = [
            [other for other in slices if _is_overlapping((other,), (axis,))]
            for slices, axis in zip(self._axis_slices, view_box, strict=True)
        ]
        total = torch.zeros_like(self._importance)
        for other_box in product(*neighbours):
            shared = _intersect_boxes(view_box, other_box)
            crop_box(total, shared, view_box).add_(crop_box(self._importance, shared, other_box))
        return self._importance / total

    def _add_windows(self, windows: Sequence[_Window], strip: Box) -> None:
        inputs = torch.cat([crop_box(self._image, window.box).flip(window.flip_axes) for window in windows])
        outputs = self._predict(pad(inputs, self._padding, "replicate") if any(self._padding) else inputs)
        for window, logits in zip(windows, crop_box(outputs, self._unpadded_box).split(1), strict=True):
            weights = self._compute_weights(window.view_box)[None, None].flip(window.flip_axes)
            logits = logits.flip(window.flip_axes) if window.flip_axes else logits
            shared = _intersect_boxes(window.box, strip)
            row_pairs = (crop_box(values, shared, window.box).unbind(2) for values in (logits, weights))
            for index, (row, row_weights) in enumerate(zip(*row_pairs, strict=True), shared[0].start):
                if index not in self._rows:
                    self._rows[index] = row.new_zeros(*row.shape[:2], *get_box_shape(strip[1:]))
                crop_box(self._rows[index], shared[1:], strip[1:]).addcmul_(row, row_weights)

    def __call__(self, box: Box) -> Tensor:
        rows = box[0]
        strip = (create_full_box(self._image.shape[2:])[0], *box[1:])
        if self._pending_windows is None:
            self._pending_windows = self._list_windows(strip)
        self._rows = {index: row for index, row in self._rows.items() if index >= rows.start}
        windows = []
        while self._pending_windows and self._pending_windows[0].box[0].start < rows.stop:
            windows.append(self._pending_windows.popleft())
        for start in range(0, len(windows), self._batch_size):
            self._add_windows(windows[start : start + self._batch_size], strip)
        return torch.stack([self._rows[index] for index in range(rows.start, rows.stop)], 2)
