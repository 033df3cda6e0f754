"""Conversion and validation of the label that corresponds to a network's logits."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from evseg.networks.heads import to_plain_tensor
from evseg.utils.errors import UserError

# Conversion must not synchronize with the device, so it marks invalid pixels and the range check reports them.
_NOT_ONE_HOT = torch.iinfo(torch.int64).min
_NOT_INTEGER = _NOT_ONE_HOT + 1


def convert_label(label: Tensor, logits_shape: Sequence[int], class_count: int | None = None) -> Tensor:
    """Return int64 class indices ``(batch, 1, *spatial)``. Validate their values with :func:`check_label_range`.

    Args:
        label: class indices ``(batch, 1, *spatial)`` or ``(batch, *spatial)``, or one-hot ``(batch, class, *spatial)``.
        logits_shape: ``(batch, channel, *spatial)``.
        class_count: number of channels of a one-hot label. By default, any number up to that of the logits.
    """
    batch_size, channel_count, *spatial_shape = logits_shape
    label = to_plain_tensor(label)
    if label.shape == (batch_size, *spatial_shape):
        label = label[:, None]
    one_hot_sizes = range(2, channel_count + 1) if class_count is None else [class_count]
    if all(label.shape != (batch_size, size, *spatial_shape) for size in (1, *one_hot_sizes)):
        raise UserError(
            f"label of shape {tuple(label.shape)} does not match logits of shape {tuple(logits_shape)}. Expected "
            f"class indices {(batch_size, 1, *spatial_shape)} or {(batch_size, *spatial_shape)}, or one-hot "
            f"{(batch_size, class_count or channel_count, *spatial_shape)}. Both require a batch axis."
        )

    if label.shape[1] > 1:
        maximum, indices = label.max(1, keepdim=True)
        is_one_hot = (maximum == 1) & ((label != 0).sum(1, keepdim=True) == 1)
        return indices.masked_fill(~is_one_hot, _NOT_ONE_HOT)
    indices = label.long()
    return indices.masked_fill(indices != label, _NOT_INTEGER) if label.is_floating_point() else indices


def compute_label_range(indices: Tensor) -> Tensor:
    """Return the minimum and the maximum, on the device of ``indices``."""
    return torch.stack(indices.aminmax()) if indices.numel() else indices.new_zeros(2)


def check_label_range(label_range: Tensor, class_count: int, ignore_option: str, ignore_value: int) -> None:
    """Raise a :class:`UserError` unless all labels are class indices.

    Args:
        label_range: :func:`compute_label_range` of the pixels that are not ignored.
        class_count: number of classes.
        ignore_option: name of the caller's parameter for the ignored label, for the error message.
        ignore_value: the value of that parameter.
    """
    minimum, maximum = label_range.tolist()
    if minimum == _NOT_ONE_HOT:
        raise UserError(
            "label has several channels but is not one-hot: each pixel must be 1 in one channel and 0 in all others. "
            f"To exclude pixels, pass class indices and set {ignore_option}."
        )
    if minimum == _NOT_INTEGER:
        raise UserError("label contains non-integer values. Resample class indices with mode='nearest'.")
    if minimum < 0 or maximum >= class_count:
        value = minimum if minimum < 0 else maximum
        raise UserError(
            f"label contains {value}, which is neither a class index from 0 to {class_count - 1} nor "
            f"{ignore_option}={ignore_value}. Map it to a class index, or set {ignore_option}={value} to exclude it."
        )


def _copy_to_host_async(tensor: Tensor) -> tuple[Tensor, Callable[[], bool]]:
    """Return a CPU copy, and a function that returns whether the copy is complete."""
    if not tensor.is_cuda:
        return tensor.cpu(), lambda: True
    host_tensor = tensor.to("cpu", non_blocking=True)
    return host_tensor, torch.cuda.current_stream(tensor.device).record_event().query


class AsyncLabelValidator:
    """Runs :func:`check_label_range` on each training batch without synchronizing with a CUDA device.

    The first batch, and every batch on other devices, is validated immediately. For a later CUDA batch, the error
    is raised by the first call after the device has processed that batch.
    """

    def __init__(self) -> None:
        self._pending_copies: deque[tuple[Tensor, Callable[[], bool]]] = deque()
        self._is_first_batch = True

    def validate_range(self, label_range: Tensor, class_count: int, ignore_option: str, ignore_value: int) -> None:
        if self._is_first_batch:
            check_label_range(label_range, class_count, ignore_option, ignore_value)
            self._is_first_batch = False
            return
        self._pending_copies.append(_copy_to_host_async(label_range))
        while self._pending_copies:
            host_range, is_complete = self._pending_copies[0]
            if not is_complete():
                break
            self._pending_copies.popleft()
            check_label_range(host_range, class_count, ignore_option, ignore_value)
