import pytest
import torch

from evseg.calibration.conformal import ReviewThreshold
from evseg.metrics import MetricInput, ReviewScores
from evseg.networks import SoftmaxHead


@pytest.mark.parametrize("batch_size", [1, 3])
def test_review_caught_is_the_mean_fraction_of_errors_in_the_region(batch_size):
    """Every pixel is predicted as class 1, and is in the region if its confidence is 0.6."""
    confidence = torch.tensor([[0.6, 0.6, 0.9, 0.9, 0.6], [0.6, 0.9, 0.9, 0.9, 0.9], [0.9] * 5])
    label = torch.tensor([[0, 1, 0, 0, -1], [0, 1, 1, 1, 1], [1] * 5])
    logits = torch.stack([1 - confidence, confidence], 1).log()
    metric = ReviewScores(review=ReviewThreshold("doubt", 0.25, 0.8, 10, 0.1))
    for start in range(0, 3, batch_size):
        cases = slice(start, start + batch_size)
        metric.update(MetricInput(SoftmaxHead()(logits[cases]), label[cases], names=["a", "b", "c"][cases]))
    assert {row["case"]: row["review_caught"] for row in metric.rows} == {"a": 1 / 3, "b": 1, "c": None}
    assert metric.rows[2]["predicted_dice"] == pytest.approx(2 * 0.9 / 1.9)
    assert metric.compute() == pytest.approx({"review_caught": 2 / 3, "review_area": (2 / 4 + 1 / 5 + 0) / 3})
