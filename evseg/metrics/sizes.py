"""Coverage and width of the intervals of areas and volumes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from evseg.metrics.base import CaseMetric, MetricInput, MetricValues, divide_or_none, summarize_classes
from evseg.metrics.overlap import compute_confusion_matrix

if TYPE_CHECKING:
    from evseg.calibration.sizes import SizeCalibration


class CaseSizes(NamedTuple):
    """One case's pixel counts, without the ignored pixels. Each tensor has an entry for each foreground class."""

    predicted: Tensor
    true: Tensor
    expected_errors: Tensor
    pixel_count: int
    has_ignored_pixels: bool


def measure_sizes(case: MetricInput) -> CaseSizes:
    """Return the sizes of a batch of one case."""
    confusion = compute_confusion_matrix(case.label, case.opinion.prediction, case.class_count)
    pixel_count = int(confusion.sum())
    has_ignored_pixels = pixel_count < case.label.numel()
    return CaseSizes(confusion.sum(0)[1:], confusion.sum(1)[1:], case.expected_errors, pixel_count, has_ignored_pixels)


class SizeScores(CaseMetric):
    """``size_coverage``: whether the interval contains the true size. ``size_width``: its width over the true size.

    Both are averaged over foreground classes, then over cases; ``size_width`` excludes the classes that a label lacks.
    With several foreground classes, the keys ``<metric>_<key>`` have the values of each.

    Args:
        class_keys: as for :class:`Overlap`.
        calibration: defines the intervals. If it is None, there are no values.
    """

    requires_scores = True

    def __init__(self, class_keys: Sequence[int | str] | None = None, *, calibration: SizeCalibration | None) -> None:
        super().__init__()
        self.class_keys = class_keys
        self.calibration = calibration

    def update(self, inputs: MetricInput) -> None:
        class_keys = (self.class_keys or range(inputs.class_count))[1:]
        for case in inputs.split_cases():
            row: MetricValues = {"case": case.names[0]}
            if self.calibration is not None:
                sizes = measure_sizes(case)
                margins = self.calibration.compute_margins(sizes.expected_errors)
                limits = margins.compute_limits(sizes.predicted.tolist(), sizes.pixel_count)
                pairs = list(zip(limits, sizes.true.tolist(), strict=True))
                coverages = [float(low <= true_size <= high) for (low, high), true_size in pairs]
                widths = [divide_or_none(high - low, true_size) for (low, high), true_size in pairs]
                row |= summarize_classes("size_coverage", class_keys, coverages)
                row |= summarize_classes("size_width", class_keys, widths)
            self.add(rows=[row])

    def compute(self) -> MetricValues:
        return {column: self.compute_mean(column) for column in self.rows[0] if column != "case"}
