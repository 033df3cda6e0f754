"""The input of a metric, and the base classes that accumulate metric state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from scipy import sparse
from torch import Tensor

from evseg.dirichlet import Opinion
from evseg.expected_dice import EXPONENTS, QualityCalibration, compute_expected_overlap
from evseg.networks.heads import to_plain_tensor
from evseg.networks.labels import check_label_range, compute_label_range, convert_label
from evseg.size_interval import compute_expected_errors
from evseg.utils.errors import UserError
from evseg.utils.labels import IGNORE_INDEX

MetricValues = dict[str, Any]
"""Metric names and values. An undefined value is None."""

Replicates = dict[str, Tensor]
"""Each metric's float64 values in bootstrap replicates. An undefined value is NaN."""


class MetricInput:
    """A batch's opinion and label. Derived tensors are cached, so that all metrics share them.

    Args:
        opinion: the output of a head, ``(batch, class, *spatial)``.
        label: class indices ``(batch, 1, *spatial)`` or ``(batch, *spatial)``, or one-hot ``(batch, class, *spatial)``.
        names: the name of each case in the batch.
        logits: all output channels of the network, for metrics that read auxiliary channels.
        instances: ground-truth instance ids, ``(batch, 1, *spatial)``.
        pixel_area: the area of one pixel of ``label``, in pixels of the network's input.
        ignore_index: pixels with this label are excluded.
        image: the network's input, ``(batch, channel, *spatial)``.
        spacing: the size of a pixel of ``label`` in millimetres, if it is known.
        patients: the patient id of each case, or None where it is unknown.
        keep_case_sums: whether pooled metrics also store each case's sums, for :meth:`Metric.compute_replicates`.

    Attributes:
        label: int64 class indices ``(batch, 1, *spatial)``, with ``IGNORE_INDEX`` at excluded pixels.
        is_valid: of the same shape, whether a pixel is included; None if all are.
        block_maps: of a streamed case, the assembled results of :meth:`Metric.compute_block_maps`.
    """

    def __init__(
        self,
        opinion: Opinion,
        label: Tensor,
        *,
        names: Sequence[str] = (),
        logits: Tensor | None = None,
        instances: Tensor | None = None,
        pixel_area: float = 1.0,
        ignore_index: int = IGNORE_INDEX,
        image: Tensor | None = None,
        spacing: Sequence[float] | None = None,
        patients: Sequence[str | None] = (),
        keep_case_sums: bool = False,
    ) -> None:
        self.opinion = opinion
        self.class_count = opinion.logits.shape[1]
        self.label = convert_label(label, opinion.logits.shape, self.class_count)
        self.names = list(names) or [""] * len(self.label)
        self.logits = opinion.logits if logits is None else to_plain_tensor(logits)
        self.instances = None if instances is None else to_plain_tensor(instances)
        self.pixel_area = pixel_area
        self.image = None if image is None else to_plain_tensor(image)
        self.spacing = spacing
        self.patients = list(patients) or [None] * len(self.label)
        self.keep_case_sums = keep_case_sums
        self.block_maps: Mapping[str, Tensor] = {}
        self.is_valid: Tensor | None = None
        self._validate_label(ignore_index)
        if not opinion.logits.is_meta and opinion.confidence.sum().isnan():
            raise UserError("The network's logits are not finite, so metrics cannot be computed.")

    def _validate_label(self, ignore_index: int) -> None:
        """Check the label's range, and replace ``ignore_index`` with ``IGNORE_INDEX``."""
        label_range = compute_label_range(self.label).cpu()
        minimum, maximum = label_range.tolist()
        if minimum <= ignore_index <= maximum:
            self.is_valid = self.label != ignore_index
            label_range = compute_label_range(torch.where(self.is_valid, self.label, 0))
            if ignore_index != IGNORE_INDEX:
                self.label = torch.where(self.is_valid, self.label, IGNORE_INDEX)
        check_label_range(label_range, self.class_count, "ignore_index", ignore_index)

    @cached_property
    def _valid_index(self) -> Tensor | slice:
        return slice(None) if self.is_valid is None else self.is_valid.flatten().nonzero()[:, 0]

    def count_valid(self, mask: Tensor) -> int:
        """Return how many pixels of a boolean ``mask`` are set and not ignored. ``sum`` would copy it to int64."""
        return int((mask if self.is_valid is None else mask & self.is_valid).count_nonzero())

    def select_valid(self, values: Tensor) -> Tensor:
        """Flatten ``(batch, 1, *spatial)`` values, and drop the ignored pixels."""
        return values.flatten()[self._valid_index]

    @cached_property
    def correct(self) -> Tensor:
        """Whether the prediction equals the label, for each pixel that is not ignored."""
        return self.select_valid(self.opinion.prediction == self.label)

    @cached_property
    def expected_overlaps(self) -> Tensor:
        """The expected overlap for each of ``EXPONENTS``."""
        return torch.stack([compute_expected_overlap(self.opinion, exponent) for exponent in EXPONENTS])

    def predict_dice(self, quality: QualityCalibration) -> float:
        return quality.predict_dice(self.expected_overlaps[EXPONENTS.index(quality.exponent)])

    @cached_property
    def expected_errors(self) -> Tensor:
        """Of one case, without its ignored pixels."""
        return compute_expected_errors(self.opinion, self.is_valid)

    @cached_property
    def core_probability(self) -> Tensor:
        """``(batch, 1, *spatial)``, from the channel after the class logits, or else from the last channel."""
        return self.logits[:, min(self.class_count, self.logits.shape[1] - 1), None].float().sigmoid()

    @cached_property
    def _case_index(self) -> Tensor:
        pixel_index = torch.arange(self.label.numel(), device=self.label.device)
        return self.select_valid(pixel_index) // self.label[0].numel()

    def sum_by_case(self, bin_index: Tensor, bin_count: int, values: Tensor | None = None) -> sparse.csr_array:
        """Return ``(case, bin_count)``: the sums of ``values``, or else the counts, of the pixels not ignored."""
        case_count = len(self.label)
        joint_index = bin_index if case_count == 1 else self._case_index * bin_count + bin_index
        sums = joint_index.bincount(None if values is None else values.double(), minlength=case_count * bin_count)
        return sparse.csr_array(sums.view(case_count, bin_count).cpu().numpy(), dtype=float)

    def split_cases(self) -> list[MetricInput]:
        """Return the opinion, label and name of each case as a batch of size 1."""
        if len(self.label) == 1:
            return [self]
        return [
            MetricInput(self.opinion.select_case(index), self.label[index : index + 1], names=[name])
            for index, name in enumerate(self.names)
        ]


class Metric:
    """Accumulates a ``state`` of tensors and lists, so that subsets and ranks are merged by addition.

    A large case is streamed, so its probabilities never exist at once (see :mod:`evseg.metrics.streaming`).

    Attributes:
        is_pooled: whether the state is a sum over pixels. Such a metric is updated with each block of a stream. Any
            other is updated once, and may read only the label and the prediction, unless it sets ``requires_scores``.
        requires_scores: whether it also reads the novelty, the undiscounted uncertainty and error probability, or
            the input's ``expected_overlaps``, ``expected_errors`` or ``core_probability``.
    """

    is_pooled = False
    requires_scores = False

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}

    @property
    def accepts_streams(self) -> bool:
        """A subclass from another package may read any attribute of its input, so it gets whole tensors."""
        return type(self).__module__.startswith("evseg.")

    def reset(self) -> None:
        self.state = {}

    def add(self, **increments: Any) -> None:
        """Add each tensor, or append the items of each list, to the state entry of the same name."""
        for key, increment in increments.items():
            if key in self.state:
                self.state[key] += increment
            else:
                self.state[key] = increment.clone() if isinstance(increment, Tensor) else list(increment)

    def get_cpu_state(self) -> dict[str, Any]:
        """Return the state with its tensors on the CPU, for transfer to another rank."""
        return {key: value.cpu() if isinstance(value, Tensor) else value for key, value in self.state.items()}

    def compute_block_maps(self, block: MetricInput) -> dict[str, Tensor]:
        """Return further ``(1, 1, *spatial)`` maps of a stream's block, which :meth:`update` needs for the case."""
        return {}

    def update(self, inputs: MetricInput) -> None:
        raise NotImplementedError

    def compute(self) -> MetricValues:
        raise NotImplementedError

    def compute_replicates(self, weights: Tensor) -> Replicates:
        """Return the values that can be resampled, given ``(case, replicate)`` counts of how often a case is drawn."""
        return {}

    def sum_cases(self, key: str, weights: Tensor) -> Tensor:
        """Return ``(bin, replicate)``: the weighted sums of a state entry that lists ``sum_by_case`` results."""
        return torch.from_numpy(sparse.vstack(self.state[key]).T @ weights.numpy())


class CaseMetric(Metric):
    """A metric that stores one row for each case. Columns that start with ``_`` are internal."""

    @property
    def rows(self) -> list[MetricValues]:
        return self.state.get("rows", [])

    def compute_mean(self, column: str) -> float | None:
        """Return the mean over the cases for which ``column`` is defined."""
        values = [row[column] for row in self.rows if row[column] is not None]
        return divide_or_none(sum(values), len(values))

    def compute_replicates(self, weights: Tensor) -> Replicates:
        """Resample each value of :meth:`compute` that is the mean of the column of the same name."""
        replicates = {}
        for key, value in self.compute().items():
            if key in self.rows[0] and value == self.compute_mean(key):
                column = weights.new_tensor([torch.nan if row[key] is None else row[key] for row in self.rows])
                replicates[key] = (column.nan_to_num() @ weights) / (column.isfinite().double() @ weights)
        return replicates


class Foreground(Metric):
    """Computes metrics over the union of true and predicted foreground, with the key prefix ``foreground_``.

    Args:
        metrics: at most one instance of each class, because they share one state.
    """

    is_pooled = True

    def __init__(self, metrics: Sequence[Metric]) -> None:
        super().__init__()
        self.metrics = metrics

    @property
    def accepts_streams(self) -> bool:
        return all(metric.is_pooled for metric in self.metrics)

    def _bind_state(self) -> None:
        for metric in self.metrics:
            metric.state = self.state

    def update(self, inputs: MetricInput) -> None:
        is_background = (inputs.label == 0) & (inputs.opinion.prediction == 0)
        foreground_label = torch.where(is_background, IGNORE_INDEX, inputs.label)
        foreground_inputs = MetricInput(inputs.opinion, foreground_label, keep_case_sums=inputs.keep_case_sums)
        self._bind_state()
        for metric in self.metrics:
            metric.update(foreground_inputs)

    def compute(self) -> MetricValues:
        self._bind_state()
        return {f"foreground_{key}": value for metric in self.metrics for key, value in metric.compute().items()}

    def compute_replicates(self, weights: Tensor) -> Replicates:
        self._bind_state()
        replicates = [metric.compute_replicates(weights) for metric in self.metrics]
        return {f"foreground_{key}": values for entries in replicates for key, values in entries.items()}


def divide_or_none(numerator: Tensor | float, denominator: Tensor | float) -> float | None:
    return float(numerator) / float(denominator) if denominator else None


def summarize_classes(key: str, class_keys: Sequence[int | str], values: Sequence[float | None]) -> MetricValues:
    """Return the mean of the defined ``values`` as ``key`` and, if there are several, each as ``<key>_<class key>``."""
    defined = [value for value in values if value is not None]
    class_values = {f"{key}_{class_key}": value for class_key, value in zip(class_keys, values, strict=True)}
    return {key: divide_or_none(sum(defined), len(defined))} | (class_values if len(values) > 1 else {})
