"""The meta-policy's observation of the training run."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evseg.logit_stream import Logits, LogitStream
from evseg.losses import EvidentialLoss
from evseg.networks.heads import to_plain_tensor
from evseg.networks.labels import check_label_range, compute_label_range, convert_label
from evseg.utils import distributed
from evseg.utils.errors import check_choice

FEATURES = ("accuracy", "evidence", "loss", "progress", "kl_weight", "val_accuracy")

_OFFSET_MULTIPLIER = 7919
"""A prime, so that consecutive steps sample different pixels."""

_AVERAGE_DECAY = 0.7
_AVERAGE_UPDATE_WEIGHT = 0.3
_LOG_FEATURE_SCALE = 5
_MIN_UNCERTAINTY = 1e-12
_MIN_KL_WEIGHT = 1e-4


def compute_balanced_indices(classes: Tensor) -> Tensor:
    """Return the indices of ``classes``, repeated so that all classes are about equally frequent."""
    class_counts = classes.bincount()
    return torch.repeat_interleave((class_counts.max() / class_counts[classes]).round().long())


class LogitSample(NamedTuple):
    """A flat sample of pixels or images: ``logits`` is ``(1, channel, n)``, ``label`` class indices ``(1, 1, n)``."""

    logits: Tensor
    label: Tensor

    @classmethod
    def subsample(cls, logits: Logits, label: Tensor, pixel_count: int, offset: int = 0) -> LogitSample:
        """Copy about ``pixel_count`` evenly spaced pixels of a batch, and at least one of each case.

        ``label`` is class indices or one-hot, as for :class:`EvidentialLoss`.
        """
        label = convert_label(label, logits.shape)
        pixels_per_case = logits.shape[2:].numel()
        stride = min((label.numel() // pixel_count) | 1, pixels_per_case)

        def select_pixels(values: Tensor) -> Tensor:
            selected = values.reshape(*values.shape[:2], -1)[..., offset % stride :: stride]
            return selected.transpose(0, 1).flatten(1)[None]

        if isinstance(logits, LogitStream):
            selected = logits.select_pixels(torch.arange(offset % stride, pixels_per_case, stride, device=label.device))
        else:
            selected = select_pixels(to_plain_tensor(logits).detach()).to(torch.float32, copy=True)
        return cls(selected, select_pixels(label).clone())

    @classmethod
    def all_gather(cls, parts: Iterable[Sequence[Tensor]]) -> LogitSample:
        """Concatenate the ``(logits, label)`` pairs of all ranks, on the CPU."""
        local_parts = [(logits.cpu(), label.cpu()) for logits, label in parts]
        all_parts = [part for rank_parts in distributed.all_gather_object(local_parts) for part in rank_parts]
        all_logits, all_labels = zip(*all_parts, strict=True)
        return cls(torch.cat(all_logits, 2), torch.cat(all_labels, 2))

    def drop_ignored(self, loss: EvidentialLoss) -> LogitSample:
        """Return the class logits and validated labels of the pixels whose label is not ``loss.ignore_label``."""
        is_valid = self.label.flatten() != loss.ignore_label
        logits = loss.head.select_class_logits(self.logits)[..., is_valid]
        label = self.label[..., is_valid]
        check_label_range(compute_label_range(label), logits.shape[1], "ignore_label", loss.ignore_label)
        return LogitSample(logits, label)


class TrainingState:
    """Buffers logits of recent training steps, and computes the paper's six state features.

    Mean evidence, loss and lambda are on a logarithmic scale, because each spans orders of magnitude.

    Args:
        features: the subset of :data:`FEATURES` that the policy observes. The others are set to 0.
        step_count: number of recent steps to buffer.
        pixel_count: number of pixels to buffer of each step.
    """

    def __init__(self, features: Sequence[str] = FEATURES, step_count: int = 16, pixel_count: int = 256) -> None:
        for feature in features:
            check_choice("features", feature, FEATURES)
        self.feature_mask = torch.tensor([name in features for name in FEATURES])
        self.pixel_count = pixel_count
        self.recent_samples: deque[Sequence[Tensor]] = deque(maxlen=step_count)
        self.loss_value = torch.zeros(())
        self.averages: dict[str, float] = {}

    def observe_step(self, step: int, logits: Tensor, label: Tensor, loss_value: Tensor) -> None:
        sample = LogitSample.subsample(logits, label, self.pixel_count, offset=step * _OFFSET_MULTIPLIER)
        self.recent_samples.append(sample)
        self.loss_value = to_plain_tensor(loss_value).detach()

    def gather_recent_samples(self, loss: EvidentialLoss) -> LogitSample:
        """Return the buffered pixels of all ranks, without the ignored ones."""
        return LogitSample.all_gather(self.recent_samples).drop_ignored(loss)

    def update_average(self, name: str, value: float) -> None:
        self.averages[name] = _AVERAGE_DECAY * self.averages.get(name, value) + _AVERAGE_UPDATE_WEIGHT * value

    def compute_features(self, sample: LogitSample, loss: EvidentialLoss, progress_fraction: float) -> Tensor:
        """Return the state vector, in the order of :data:`FEATURES`."""
        accuracy = (sample.logits.argmax(1) == sample.label[:, 0]).float().mean()
        mean_evidence = loss.head(sample.logits).uncertainty.clamp_min(_MIN_UNCERTAINTY).reciprocal().mean()
        values = (
            float(accuracy),
            math.log(mean_evidence) / _LOG_FEATURE_SCALE,
            math.asinh(self.loss_value),
            progress_fraction,
            math.log(max(self.averages["kl_weight"], _MIN_KL_WEIGHT)) / _LOG_FEATURE_SCALE,
            self.averages.get("val_accuracy", 0.0),
        )
        return torch.tensor(values) * self.feature_mask

    def state_dict(self) -> dict[str, Any]:
        recent_samples = [(logits.cpu(), label.cpu()) for logits, label in self.recent_samples]
        return {"recent": recent_samples, "loss": self.loss_value.cpu(), "averages": self.averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.recent_samples.clear()
        self.recent_samples.extend(state["recent"])
        self.loss_value = state["loss"]
        self.averages = dict(state["averages"])
