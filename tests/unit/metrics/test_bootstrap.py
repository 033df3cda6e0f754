import numpy as np
import pytest
import torch
from scipy import stats

from evseg.metrics import (
    CalibrationError,
    CaseMetric,
    ClassAccuracy,
    ErrorRanking,
    FailureRanking,
    Foreground,
    MetricInput,
    ObjectScores,
    Overlap,
    ProperScores,
    SurfaceScores,
)
from evseg.metrics.bootstrap import Bootstrap, compute_intervals
from evseg.networks import EvidentialHead


def generate_cases(case_count, shape=()):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(case_count, 3, *shape, generator=generator)
    label = (logits + torch.randn(logits.shape, generator=generator)).argmax(1, keepdim=True)
    return logits, label


def update_metrics(metrics, logits, label, indices, patients=None, batch_size=1):
    for batch in torch.as_tensor(indices).split(batch_size):
        inputs = MetricInput(
            EvidentialHead()(logits[batch]),
            label[batch],
            names=[f"case_{index}" for index in batch.tolist()],
            patients=[patients[index] for index in batch] if patients else (),
            instances=label[batch],
            keep_case_sums=True,
        )
        for metric in metrics:
            metric.update(inputs)
    return metrics


def create_pooled_metrics():
    return [ProperScores(), CalibrationError(), ErrorRanking(), ClassAccuracy()]


def create_segmentation_metrics():
    objects = ObjectScores(separate=lambda foreground, *_: foreground.astype(int))
    return [Overlap(), SurfaceScores(), FailureRanking(), objects, Foreground(create_pooled_metrics())]


def compute_bootstrap_intervals(logits, label, indices, patients=None, batch_size=1):
    metrics = update_metrics([*create_pooled_metrics(), Bootstrap()], logits, label, indices, patients, batch_size)
    return compute_intervals(metrics[-1].resample_metrics(metrics))


@pytest.mark.parametrize(
    ("create_metrics", "case_count", "shape", "batch_size"),
    [
        (create_pooled_metrics, 400, (), 64),
        (create_pooled_metrics, 6, (24, 24), 4),
        (create_segmentation_metrics, 6, (24, 24), 1),
    ],
)
def test_replicate_equals_metric_of_resampled_cases(create_metrics, case_count, shape, batch_size):
    logits, label = generate_cases(case_count, shape)
    if shape:
        label[1, :, :5] = -1
    draws = np.random.default_rng(0).integers(case_count, size=case_count)
    weights = torch.from_numpy(np.bincount(draws, minlength=case_count)).double()[:, None]
    metrics = update_metrics(create_metrics(), logits, label, range(case_count), batch_size=batch_size)
    oracles = update_metrics(create_metrics(), logits, label, draws, batch_size=batch_size)
    for metric, oracle in zip(metrics, oracles, strict=True):
        replicates = metric.compute_replicates(weights)
        assert replicates
        for key, values in replicates.items():
            is_binned = key.removeprefix("foreground_") in ("mue", "aurc")
            assert float(values) == pytest.approx(oracle.compute()[key], abs=3e-3 if is_binned else 1e-6), key


def test_accuracy_interval_matches_scipy():
    logits, label = generate_cases(300)
    correct = (logits.argmax(1) == label[:, 0]).numpy()
    expected = stats.bootstrap((correct,), np.mean, method="percentile", rng=1).confidence_interval
    interval = compute_bootstrap_intervals(logits, label, range(300), batch_size=128)["accuracy"]
    assert interval == pytest.approx(list(expected), abs=0.008)


def test_repeated_cases_of_a_patient_do_not_narrow_the_interval():
    logits, label = generate_cases(40)
    patients = [f"patient_{index}" for index in range(40)]
    expected = compute_bootstrap_intervals(logits, label, range(40), patients, 40)["nll"]
    repeated = (logits.repeat(9, 1), label.repeat(9, 1), range(360))
    assert compute_bootstrap_intervals(*repeated, patients * 9, 40)["nll"] == pytest.approx(expected)
    low, high = compute_bootstrap_intervals(*repeated, None, 40)["nll"]
    assert high - low == pytest.approx((expected[1] - expected[0]) / 3, rel=0.15)


def test_intervals_do_not_depend_on_case_order():
    logits, label = generate_cases(8, (6, 6))
    patients = ["a", "b", None, "a", None, "c", "b", "a"]
    expected = compute_bootstrap_intervals(logits, label, range(8), patients)
    actual = compute_bootstrap_intervals(logits, label, [1, 3, 5, 7, 0, 2, 4, 6], patients)
    assert actual == {key: pytest.approx(interval, abs=1e-12) for key, interval in expected.items()}


def test_single_patient_gives_no_intervals_and_undefined_metric_gives_none():
    logits, label = generate_cases(3, (4, 4))
    assert compute_bootstrap_intervals(logits, label, range(3), ["a"] * 3) == {}
    assert compute_bootstrap_intervals(logits, logits.argmax(1, keepdim=True), range(3))["mue"] is None


def test_custom_metric_that_is_not_a_mean_gets_no_interval():
    class WorstScore(CaseMetric):
        def compute(self):
            return {"score": min(row["score"] for row in self.rows)}

    metric = WorstScore()
    metric.add(rows=[{"score": 0.2}, {"score": 0.9}])
    assert metric.compute_replicates(torch.ones(2, 1, dtype=torch.float64)) == {}
