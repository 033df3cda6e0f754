"""Intersection over union (IoU) and Dice."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from evseg.metrics.base import CaseMetric, MetricInput, MetricValues, divide_or_none, summarize_classes
from evseg.utils.labels import IGNORE_INDEX

_CHUNK_PIXELS = 2**20
"""Bounds the int64 temporaries, which take 24 bytes for each pixel."""


def compute_confusion_matrix(label: Tensor, prediction: Tensor, class_count: int) -> Tensor:
    """Return float64 ``(true class, predicted class)`` pixel counts, on the CPU."""
    # Ignored pixels are counted in an additional first row, which is faster than masking them.
    counts = label.new_zeros((class_count + 1) * class_count)
    for true, predicted in zip(*(mask.flatten().split(_CHUNK_PIXELS) for mask in (label, prediction)), strict=True):
        counts += ((true - IGNORE_INDEX) * class_count + predicted).bincount(minlength=len(counts))
    return counts.view(-1, class_count)[1:].cpu().double()


class Overlap(CaseMetric):
    """``iou`` and ``dice``: per case, averaged over foreground classes, then over cases.

    A class absent from both masks is excluded. With several foreground classes, ``dice_<key>`` is the Dice of one.

    Args:
        class_keys: the number of each class in the user's masks, background first. The default is the class index.
    """

    def __init__(self, class_keys: Sequence[int | str] | None = None) -> None:
        super().__init__()
        self.class_keys = class_keys

    def update(self, inputs: MetricInput) -> None:
        class_keys = (self.class_keys or range(inputs.class_count))[1:]
        for name, label, prediction in zip(inputs.names, inputs.label, inputs.opinion.prediction, strict=True):
            confusion = compute_confusion_matrix(label, prediction, inputs.class_count)
            intersection = confusion.diag()[1:]
            size_sum = (confusion.sum(0) + confusion.sum(1))[1:]
            is_present = size_sum > 0
            iou = intersection / (size_sum - intersection)
            dice = [divide_or_none(2 * count, total) for count, total in zip(intersection, size_sum, strict=True)]
            row = {
                "case": name,
                "iou": divide_or_none(iou[is_present].sum(), is_present.sum()),
                **summarize_classes("dice", class_keys, dice),
            }
            self.add(rows=[row])

    def compute(self) -> MetricValues:
        means = {column: self.compute_mean(column) for column in self.rows[0] if column != "case"}
        return {"cases": len(self.rows)} | means
