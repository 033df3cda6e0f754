import numpy as np
import pytest
import torch

from evseg.metrics import ErrorRanking, MetricInput
from evseg.networks import EvidentialHead


def generate_inputs(seed, logit_range=2.0):
    torch.manual_seed(seed)
    logits = torch.randn(2, 3, 60, 70) + logit_range * torch.rand(2, 1, 60, 70)
    return MetricInput(EvidentialHead()(logits), (logits + torch.randn_like(logits)).argmax(1))


def compute_exact_curve(inputs, scores):
    """Return the error flags in ascending order of ``scores``, and the uncertainty error at each threshold."""
    is_error = ~inputs.correct.numpy()[scores.flatten().numpy().argsort()]
    return is_error, (1 - (~is_error).cumsum() / (~is_error).sum() + is_error.cumsum() / is_error.sum()) / 2


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("logit_range", [0.0, 2.0, 60.0])
def test_histogram_metrics_match_an_exact_sort(seed, logit_range):
    inputs = generate_inputs(seed, logit_range)
    metric = ErrorRanking(threshold=0.3, top=[30])
    metric.update(inputs)
    values = metric.compute()

    vacuity = inputs.opinion.vacuity
    is_error, curve = compute_exact_curve(inputs, vacuity)
    risk = is_error.cumsum() / np.arange(1, len(is_error) + 1)
    expected = {
        "mue": curve.min(),
        "mue_confidence": compute_exact_curve(inputs, inputs.opinion.error_probability)[1].min(),
        "aurc": risk.mean(),
        "accuracy_top_30": 1 - is_error[: int(0.3 * len(is_error))].mean(),
        "retained": (vacuity <= values["threshold"]).numpy().mean(),
        "retained_validation": (vacuity <= 0.3).numpy().mean(),
    }
    assert {key: values[key] for key in expected} == pytest.approx(expected, abs=1e-3)
    retained_count = round(values["retained"] * len(is_error))
    assert values["racc"] == pytest.approx(1 - is_error[:retained_count].mean())
    assert values["mue"] == pytest.approx(curve[retained_count - 1])
    coverage, covered_risk = metric.compute_risk_coverage()
    np.testing.assert_allclose(covered_risk, risk[(coverage * len(risk)).round().long().numpy() - 1])


def test_state_size_is_independent_of_the_update_count():
    metric = ErrorRanking()
    state_sizes = set()
    for seed in range(3):
        metric.update(generate_inputs(seed))
        state_sizes.add(sum(value.numel() for value in metric.state.values()))
    assert len(state_sizes) == 1


def test_mue_is_undefined_without_errors():
    metric = ErrorRanking()
    metric.update(MetricInput(EvidentialHead()(torch.eye(2)), torch.tensor([0, 1])))
    assert metric.compute()["mue"] is None
