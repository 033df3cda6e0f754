import math

import pytest
import torch
from monai.engines import SupervisedEvaluator
from monai.utils import flatten_dict
from torch.nn.functional import one_hot

from evseg.calibration.scaling import LogitScaling
from evseg.handlers.metrics import MetricsHandler
from evseg.metrics import ErrorRanking, Overlap, ProperScores
from evseg.networks import SoftmaxHead
from evseg.utils.errors import UserError


def create_batch(name, prediction, label):
    logits = one_hot(torch.tensor([prediction]), 2).mT.float()
    return {"image": logits, "label": torch.tensor([[label]]), "names": [name], "subsets": [name]}


def create_evaluator(handler):
    batches = [create_batch("a", [1, 0, 1], [1, 0, 255]), create_batch("b", [1, 1, 0], [1, 0, 0])]
    return SupervisedEvaluator("cpu", batches, torch.nn.Identity(), val_handlers=[handler])


def test_totals_subsets_and_rows_are_reported_for_each_run():
    handler = MetricsHandler(head=SoftmaxHead(), metrics=[Overlap(), ErrorRanking()], ignore_index=255)
    evaluator = create_evaluator(handler)
    for epoch in (1, 2):
        evaluator.run(epoch)
        values = evaluator.state.metrics
        assert (values["cases"], values["iou"], values["mue"]) == (2, 0.75, 0.5)
        assert values["subsets"]["b"]["iou"] == 0.5
        assert math.isnan(values["subsets"]["a"]["mue"])
        assert [(row["case"], row["iou"]) for row in handler.get_rows()] == [("a", 1), ("b", 0.5)]


def test_scaling_is_applied_and_values_are_nested_under_key():
    options = {"scaling": LogitScaling(math.log(3)), "key": "scaled", "ignore_index": 255}
    evaluator = create_evaluator(MetricsHandler(head=SoftmaxHead(), metrics=[ProperScores()], **options))
    evaluator.run()
    assert evaluator.state.metrics["scaled"]["nll"] == pytest.approx(-(4 * math.log(0.75) + math.log(0.25)) / 5)


def test_flattening_for_mlflow_keeps_the_top_level_values():
    options = {"head": SoftmaxHead(), "ignore_index": 255}
    evaluator = create_evaluator(MetricsHandler(metrics=[ProperScores()], **options))
    MetricsHandler(metrics=[ProperScores()], scaling=LogitScaling(3.0), key="scaled", **options).attach(evaluator)
    evaluator.run()
    values = evaluator.state.metrics
    assert flatten_dict(values)["nll"] == values["nll"] != values["scaled"]["nll"]


def test_report_has_intervals_for_the_total_and_for_each_subset():
    handler = MetricsHandler(head=SoftmaxHead(), metrics=[Overlap()], ignore_index=255, intervals=True)
    evaluator = create_evaluator(handler)
    evaluator.run()
    report = handler.create_report(evaluator.state.metrics)
    assert report["intervals"]["iou"] == [0.5, 1]
    assert report["bootstrap"]["cases_without_patient"] == 2
    assert report["subsets"]["a"]["intervals"] == {}
    assert "intervals" not in evaluator.state.metrics


def test_label_255_is_rejected_without_ignore_index():
    with pytest.raises(UserError, match="set ignore_index=255"):
        create_evaluator(MetricsHandler(head=SoftmaxHead(), metrics=[Overlap()])).run()
