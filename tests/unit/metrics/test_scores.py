import pytest
import torch
from torch.nn.functional import nll_loss

from evseg.metrics import ClassAccuracy, MetricInput, Predictions, ProperScores
from evseg.networks import EvidentialHead


@pytest.mark.parametrize("seed", range(3))
def test_proper_scores_match_reference_formulas(seed):
    torch.manual_seed(seed)
    opinion = EvidentialHead()(2 * torch.randn(300, 3))
    label = torch.randint(3, (300,))
    probability = opinion.probability.double()
    expected = {
        "accuracy": (probability.argmax(1) == label).double().mean().item(),
        "nll": nll_loss(probability.log(), label).item(),
        "brier": (probability - torch.eye(3)[label]).square().sum(1).mean().item(),
    }
    metric = ProperScores()
    metric.update(MetricInput(opinion, label))
    assert metric.compute() == pytest.approx(expected, abs=1e-5)


def test_class_accuracy_is_the_recall_of_each_class():
    metric = ClassAccuracy()
    metric.update(MetricInput(EvidentialHead()(torch.eye(3)[[0, 1, 1]]), torch.tensor([0, 0, 1])))
    assert metric.compute() == {"accuracy_0": 0.5, "accuracy_1": 1.0, "accuracy_2": None}
    metric.class_keys = ["0", "2", "4"]
    assert metric.compute() == {"accuracy_0": 0.5, "accuracy_2": 1.0, "accuracy_4": None}


def test_predictions_stores_a_row_for_each_sample():
    opinion = EvidentialHead(activation="relu")(torch.tensor([[0.0, 2.0]]))
    metric = Predictions()
    metric.update(MetricInput(opinion, torch.tensor([0]), names=["a"]))
    expected = {"case": "a", "label": 0, "prediction": 1, "confidence": 0.75, "uncertainty": 0.5}
    assert metric.rows == [pytest.approx(expected)]
