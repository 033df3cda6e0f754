import pytest
import torch
from torch.nn.functional import one_hot

from evseg.metrics import MetricInput, Overlap
from evseg.networks import SoftmaxHead


def test_overlap_counts_false_positives_and_excludes_absent_classes_and_ignored_pixels():
    prediction = torch.tensor([[1, 1, 0, 2], [1, 0, 0, 0], [0, 0, 0, 0]])
    label = torch.tensor([[1, 0, 0, -1], [0, 0, 0, 0], [0, 0, 0, 0]])
    metric = Overlap()
    metric.update(MetricInput(SoftmaxHead()(9.0 * one_hot(prediction, 3).mT), label))
    assert [row["iou"] for row in metric.rows] == [0.5, 0, None]
    assert metric.compute() == pytest.approx({"cases": 3, "iou": 0.25, "dice": 1 / 3, "dice_1": 1 / 3, "dice_2": None})
