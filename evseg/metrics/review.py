"""Error recall and area of the review region."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from evseg.expected_dice import QualityCalibration
from evseg.metrics.base import CaseMetric, MetricInput, MetricValues, divide_or_none

if TYPE_CHECKING:
    from evseg.calibration.conformal import ReviewThreshold


class ReviewScores(CaseMetric):
    """``review_caught`` and ``review_area``: the fractions of misclassified and of all pixels in the review region.

    Both are averaged over cases; ``review_caught`` excludes cases without errors. Rows also have ``predicted_dice``.

    Args:
        review: defines the review region.
        quality: the calibration of ``predicted_dice``.
    """

    requires_scores = True

    def __init__(self, *, review: ReviewThreshold, quality: QualityCalibration | None = None) -> None:
        super().__init__()
        self.quality = quality or QualityCalibration()
        self.review = review

    def update(self, inputs: MetricInput) -> None:
        for case in inputs.split_cases():
            in_region = self.review.compute_mask(case.opinion)
            prediction = case.opinion.prediction
            is_error = prediction != case.label.to(prediction.dtype)  # else a stream's mask is promoted to int64
            row = {
                "case": case.names[0],
                "predicted_dice": case.predict_dice(self.quality),
                "review_caught": divide_or_none(case.count_valid(in_region & is_error), case.count_valid(is_error)),
                "review_area": divide_or_none(
                    case.count_valid(in_region), case.count_valid(torch.ones_like(in_region))
                ),
            }
            self.add(rows=[row])

    def compute(self) -> MetricValues:
        return {key: self.compute_mean(key) for key in ("review_caught", "review_area")}
