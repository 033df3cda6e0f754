from types import SimpleNamespace

import numpy as np
import pytest
import torch

from evseg.dirichlet import Dirichlet, DiscountedOpinion
from evseg.export.worklist import sort_rows
from evseg.metrics import FailureRanking, MetricInput

MEAN_INTENSITY_DETECTOR = SimpleNamespace(compute_score=lambda image: float(image.mean()))


def create_case(name, margin, label, *, ood_score=0.0, novelty_log_odds=-30.0):
    """The prediction is foreground in all four pixels if ``margin`` is positive."""
    logits = torch.tensor([[[-margin] * 4, [margin] * 4]])
    opinion = DiscountedOpinion(Dirichlet(logits, "exp"), torch.full((1, 1, 4), novelty_log_odds))
    return MetricInput(opinion, torch.tensor([[label]]), names=[name], image=torch.full((1, 1, 4), ood_score))


def test_failure_aurc_keeps_cases_in_reverse_worklist_order():
    metric = FailureRanking(detector=MEAN_INTENSITY_DETECTOR)
    metric.update(create_case("confident", 9.0, [1, 1, 1, 0]))
    metric.update(create_case("unfamiliar", 20.0, [0, 0, 0, 0], ood_score=2.0))
    metric.update(create_case("uncertain", 1.0, [1, 1, 0, 0]))
    metric.update(create_case("empty", -30.0, [0, 0, 0, 0]))
    metric.update(create_case("novel", 20.0, [1, 0, 0, 0], novelty_log_odds=1.0))
    metric.update(create_case("exact", 3.0, [1, 1, 1, 1]))
    order = [row["case"] for row in sort_rows(metric.rows)]
    assert order[:4] == ["unfamiliar", "novel", "uncertain", "exact"]

    dice = {"confident": 6 / 7, "unfamiliar": 0, "uncertain": 2 / 3, "empty": 1, "novel": 2 / 5, "exact": 1}
    risks = [1 - dice[name] for name in reversed(order)]
    expected = np.mean([np.mean(risks[:count]) for count in range(1, 7)])
    assert metric.compute() == {"failure_aurc": pytest.approx(expected)}
