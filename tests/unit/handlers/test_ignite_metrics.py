import json
import math
import multiprocessing
import sys
from datetime import timedelta

import pytest
import torch
from ignite.engine import Engine
from ignite.exceptions import NotComputableError
from monai.data import DataLoader, MetaTensor
from monai.engines import SupervisedEvaluator
from monai.handlers import from_engine
from monai.transforms import AsDiscreted
from torch.nn.functional import one_hot

from evseg.handlers.ignite_metrics import Accuracy, ExpectedCalibrationError, MeanIoU, MisclassificationUncertaintyError
from evseg.metrics import CalibrationError, ErrorRanking, MetricInput, Overlap, ProperScores
from evseg.networks import EvidentialHead
from evseg.utils.errors import UserError

WRAPPERS = {
    "iou": MeanIoU,
    "ece": ExpectedCalibrationError,
    "mue": MisclassificationUncertaintyError,
    "accuracy": Accuracy,
}


def generate_cases(spatial_shape=(6, 5), case_count=4):
    torch.manual_seed(0)
    logits = 2 * torch.randn(case_count, 3, *spatial_shape)
    return logits, (logits + 2 * torch.randn_like(logits)).argmax(1, keepdim=True)


def compute_expected_values(logits, label):
    values = {}
    for metric in (Overlap(), CalibrationError(), ErrorRanking(), ProperScores()):
        metric.update(MetricInput(EvidentialHead()(logits), label))
        values |= metric.compute()
    return {key: values[key] for key in WRAPPERS}


def run_evaluator(logits, labels, metric_options=None, **evaluator_options):
    cases = [{"image": MetaTensor(image), "label": label} for image, label in zip(logits, labels, strict=True)]
    metrics = {key: wrapper(**metric_options or {}) for key, wrapper in WRAPPERS.items()}
    evaluator = SupervisedEvaluator(
        "cpu",
        DataLoader(cases, batch_size=3),
        torch.nn.Identity(),
        key_val_metric={"iou": metrics.pop("iou")},
        additional_metrics=metrics,
        **evaluator_options,
    )
    evaluator.run()
    assert evaluator.state.best_metric == evaluator.state.metrics["iou"]
    return evaluator.state.metrics


@pytest.mark.parametrize("decollate", [True, False])
@pytest.mark.parametrize("output_transform", [None, from_engine(["pred", "label"])])
@pytest.mark.parametrize("spatial_shape", [(), (6, 5), (3, 4, 5)])
def test_stock_evaluator_reports_the_values_of_the_wrapped_metrics(decollate, output_transform, spatial_shape):
    logits, label = generate_cases(spatial_shape, case_count=11)
    labels = [MetaTensor(case.float()) for case in label] if spatial_shape else label.flatten().tolist()
    values = run_evaluator(logits, labels, {"output_transform": output_transform}, decollate=decollate)
    assert values == pytest.approx(compute_expected_values(logits, label))


def test_logits_are_read_before_postprocessing_by_default():
    logits, label = generate_cases()
    postprocessing = AsDiscreted("pred", argmax=True)
    values = run_evaluator(logits, label, postprocessing=postprocessing)
    assert values == pytest.approx(compute_expected_values(logits, label))
    with pytest.raises(UserError, match="at least 2 classes"):
        run_evaluator(
            logits, label, {"output_transform": from_engine(["pred", "label"])}, postprocessing=postprocessing
        )


def test_perfect_prediction_with_one_hot_labels_has_iou_one_and_undefined_mue():
    label = one_hot(generate_cases()[1][:, 0], 3).movedim(-1, 1).float()
    values = run_evaluator(9 * label, label)
    assert (values["iou"], values["accuracy"]) == (1, 1)
    assert math.isnan(values["mue"])


def test_label_255_requires_ignore_index():
    logits, label = generate_cases()
    label[:, :, 4:] = 255
    expected = compute_expected_values(logits[:, :, :4], label[:, :, :4])
    assert run_evaluator(logits, label.byte(), {"ignore_index": 255}) == pytest.approx(expected)
    with pytest.raises(UserError, match="set ignore_index=255"):
        run_evaluator(logits, label.byte())


@pytest.mark.parametrize("output_format", ["pair", "dictionary", "decollated"])
def test_plain_ignite_engine_is_supported_and_state_is_reset_between_runs(output_format):
    logits, label = generate_cases()
    outputs = {
        "pair": (logits, label),
        "dictionary": {"pred": logits, "label": label},
        "decollated": [{"pred": case[0], "label": case[1]} for case in zip(logits, label, strict=True)],
    }
    engine = Engine(lambda _, output: output)
    Accuracy().attach(engine, "accuracy")
    engine.run([(-logits, label)])
    values = engine.run([outputs[output_format]]).metrics
    assert values["accuracy"] == pytest.approx((logits.argmax(1, keepdim=True) == label).float().mean().item())


def test_compute_before_update_raises():
    with pytest.raises(NotComputableError, match="MeanIoU"):
        MeanIoU().compute()


def evaluate_shard(rank, directory):
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", init_method=(directory / "store").as_uri(), rank=rank, world_size=2, timeout=timedelta(seconds=30)
    )
    logits, label = generate_cases()
    label[:, :, 4:] = 255
    shard = slice(3) if rank == 0 else slice(3, None)
    values = run_evaluator(logits[shard], label[shard], {"ignore_index": 255})
    (directory / f"{rank}.json").write_text(json.dumps(values))
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="requires the fork start method")
def test_two_ranks_with_unequal_shards_report_the_single_process_values(tmp_path):
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=evaluate_shard, args=(rank, tmp_path), daemon=True) for rank in range(2)]
    for process in processes:
        process.start()
    logits, label = generate_cases()
    expected = compute_expected_values(logits[:, :, :4], label[:, :, :4])
    for rank, process in enumerate(processes):
        process.join(60)
        assert process.exitcode == 0
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == pytest.approx(expected)
