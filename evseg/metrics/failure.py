"""The order in which cases are reviewed, and how well it ranks the failed segmentations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from evseg.dirichlet import NOVELTY_THRESHOLD
from evseg.expected_dice import QualityCalibration
from evseg.metrics.base import CaseMetric, MetricInput, MetricValues, Replicates
from evseg.metrics.overlap import Overlap
from evseg.metrics.ranking import compute_aurc
from evseg.transforms.postprocessing import MAX_NOVEL_FRACTION, MAX_OOD_SCORE
from evseg.utils.errors import UserError

if TYPE_CHECKING:
    from evseg.calibration.ood import OODDetector

_STATUS_ORDER = ("unfamiliar", "novel", "familiar", "failed")


def get_case_status(ood_score: float, novel_fraction: float) -> str:
    """Return the worklist's ``status`` of a case that has a prediction."""
    if ood_score > MAX_OOD_SCORE:
        return "unfamiliar"
    return "novel" if novel_fraction > MAX_NOVEL_FRACTION else "familiar"


def get_review_sort_key(row: Mapping[str, Any]) -> tuple[int, float, str]:
    """Out-of-distribution cases come first and failed cases last. Within a status, predicted Dice is ascending."""
    return _STATUS_ORDER.index(row["status"]), row.get("predicted_dice", 0), row["case"]


def compute_case_dice(case: MetricInput) -> float:
    """Return the mean foreground Dice of a batch of one case; 1 if neither mask has foreground."""
    overlap = Overlap()
    overlap.update(case)
    dice = overlap.rows[0]["dice"]
    return 1.0 if dice is None else dice


class FailureRanking(CaseMetric):
    """``failure_aurc``: the mean over k of the mean 1 - Dice of the worklist's last k cases.

    A case without foreground in either mask has a Dice of 1. Rows have ``status`` and ``predicted_dice``.

    Args:
        detector: the case-level out-of-distribution detector. It requires the input's ``image``.
        quality: the calibration of ``predicted_dice``.
    """

    requires_scores = True

    def __init__(self, *, detector: OODDetector | None = None, quality: QualityCalibration | None = None) -> None:
        super().__init__()
        self.quality = quality or QualityCalibration()
        self.detector = detector

    def _compute_ood_score(self, inputs: MetricInput, index: int) -> float:
        if self.detector is None:
            return 0.0
        if inputs.image is None:
            raise UserError("FailureRanking has a detector, so it requires a MetricInput with an image.")
        return self.detector.compute_score(inputs.image[index])

    def update(self, inputs: MetricInput) -> None:
        for index, case in enumerate(inputs.split_cases()):
            novelty = case.opinion.novelty
            novel_count = 0 if novelty is None else int((novelty >= NOVELTY_THRESHOLD).count_nonzero())
            row = {
                "case": case.names[0],
                "predicted_dice": case.predict_dice(self.quality),
                "status": get_case_status(self._compute_ood_score(inputs, index), novel_count / case.label.numel()),
                "_risk": 1 - compute_case_dice(case),
            }
            self.add(rows=[row])

    def compute_replicates(self, weights: Tensor) -> Replicates:
        order = sorted(range(len(self.rows)), key=lambda index: get_review_sort_key(self.rows[index]), reverse=True)
        risks = weights.new_tensor([[self.rows[index]["_risk"]] for index in order])
        return {"failure_aurc": compute_aurc(risks * weights[order], weights[order])}

    def compute(self) -> MetricValues:
        replicates = self.compute_replicates(torch.ones(len(self.rows), 1, dtype=torch.float64))
        return {key: float(values) for key, values in replicates.items()}
