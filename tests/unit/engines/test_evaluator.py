import pytest
import torch
from ignite.engine import Events
from monai.handlers import MeanDice, from_engine
from monai.inferers import SimpleInferer
from monai.transforms import AsDiscreted

from evseg.engines import Evaluator
from evseg.engines.evaluator import predict_logits

LOGITS = torch.randn(2, 2, 4, 6, generator=torch.Generator().manual_seed(0))
MASK = LOGITS.argmax(1, keepdim=True)


@pytest.mark.parametrize("label_shape", [(2, 1, 8, 12), (2, 8, 12)])
def test_logits_are_resampled_to_the_label_and_stay_batched(label_shape):
    evaluator = Evaluator("cpu", [{"image": LOGITS, "label": torch.zeros(label_shape)}], torch.nn.Identity())
    evaluator.run()
    expected = torch.nn.functional.interpolate(LOGITS, (8, 12), mode="bilinear")
    torch.testing.assert_close(evaluator.state.output["pred"], expected)


def test_monai_metric_receives_decollated_output():
    metric = MeanDice(output_transform=from_engine(["pred", "label"]))
    batches = [{"image": MASK.float(), "label": MASK}]
    evaluator = Evaluator("cpu", batches, torch.nn.Identity(), key_val_metric={"dice": metric})
    evaluator.run()
    assert evaluator.state.metrics["dice"] == 1
    assert [item["pred"].shape for item in evaluator.state.output] == [(1, 4, 6)] * 2


def test_predict_skips_postprocessing_for_one_call():
    evaluator = Evaluator("cpu", [], torch.nn.Identity(), postprocessing=AsDiscreted("pred", argmax=True))
    assert torch.equal(evaluator.predict({"image": LOGITS}, postprocess=False)["pred"], LOGITS)
    scans = [object(), object()]
    outputs = evaluator.predict({"image": LOGITS, "image_scan": scans})
    assert [output["pred"].tolist() for output in outputs] == MASK.tolist()
    assert [item["image_scan"] for item in evaluator.state.batch] == scans


def test_empty_loader_still_fires_run_and_epoch_events():
    expected_events = [Events.STARTED, Events.EPOCH_STARTED, Events.EPOCH_COMPLETED, Events.COMPLETED]
    evaluator = Evaluator("cpu", [], torch.nn.Identity())
    fired_events = []
    for event in (*expected_events, Events.ITERATION_COMPLETED):
        evaluator.add_event_handler(event, lambda engine: fired_events.append(engine.last_event_name))
    evaluator.run()
    assert fired_events == expected_events


def test_predict_logits_uses_evaluation_mode_temporarily():
    network = torch.nn.BatchNorm2d(2)
    for logits, label in predict_logits([{"image": LOGITS + 5, "label": MASK}], network, SimpleInferer()):
        torch.testing.assert_close(logits, LOGITS + 5, atol=1e-3, rtol=0)
        assert torch.equal(label, MASK)
        assert not logits.requires_grad
        assert network.training
        assert torch.is_grad_enabled()
