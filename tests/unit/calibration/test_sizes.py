import numpy as np
import pytest
import torch

from evseg import logit_stream
from evseg.calibration import Calibration, Calibrator, SizeCalibration
from evseg.calibration.sizes import estimate_sizes, fit_conformal_sizes
from evseg.calibration.stored import parse_calibrations, serialize_calibrations
from evseg.dirichlet import DiscountedOpinion
from evseg.inferers import FlipSlidingWindowInferer
from evseg.metrics import MetricInput, SizeScores
from evseg.metrics.sizes import CaseSizes, measure_sizes
from evseg.networks import SoftmaxHead
from evseg.size_interval import compute_expected_errors
from evseg.transforms import postprocessing


def measure_coverage(fit, case_count, distribution):
    """Each class is an independent trial, in which the size error is the expected error times a random factor."""
    generator = np.random.default_rng(0)
    shape = (case_count + 1, 40_000)
    expected_errors = torch.from_numpy(generator.uniform(5, 500, shape))
    predicted = torch.full(shape, 1e6, dtype=torch.float64)
    true = predicted + (expected_errors + 1) * torch.from_numpy(getattr(generator, distribution)(size=shape))
    new_case, *cases = (CaseSizes(*rows, 10**9, False) for rows in zip(predicted, true, expected_errors, strict=True))
    margins = fit(cases).compute_margins(new_case.expected_errors)
    low, high = np.transpose(margins.compute_limits(new_case.predicted.tolist(), new_case.pixel_count))
    return np.mean((low <= new_case.true.numpy()) & (new_case.true.numpy() <= high))


def generate_batches(count, seed):
    """The image is its own logits."""
    generator = torch.Generator().manual_seed(seed)
    images = 2 * torch.randn(count, 1, 3, 8, 8, generator=generator)
    labels = (images + torch.randn(images.shape, generator=generator)).argmax(2, keepdim=True)
    return [{"image": image, "label": label} for image, label in zip(images, labels, strict=True)]


def fit_calibration(review):
    network = torch.nn.PReLU(init=1.0)
    inferer = FlipSlidingWindowInferer(precision="float32", supports_flips=False)
    validation = generate_batches(3, 1)
    return Calibrator(network=network, inferer=inferer, head=SoftmaxHead(), validation=validation, review=review).fit()[
        0
    ]


@pytest.mark.parametrize(("case_count", "expected"), [(9, 9 / 10), (14, 14 / 15), (29, 27 / 30)])
def test_conformal_coverage_is_exact_for_skewed_errors(case_count, expected):
    assert measure_coverage(fit_conformal_sizes, case_count, "exponential") == pytest.approx(expected, abs=0.005)


def test_estimate_has_nominal_coverage_for_normal_errors():
    assert measure_coverage(estimate_sizes, 3, "normal") == pytest.approx(0.9, abs=0.005)


def test_calibrator_takes_the_conformal_quantile_of_the_review_cases():
    review = generate_batches(19, 0)
    calibration = fit_calibration(review)
    scores = []
    for batch in review:
        probability = calibration(SoftmaxHead(), batch["image"]).probability[0].numpy()
        is_predicted = probability.argmax(0) == 2
        expected_errors = (1 - probability[2])[is_predicted].sum() + probability[2][~is_predicted].sum()
        scores.append(abs(int((batch["label"] == 2).sum()) - is_predicted.sum()) / (expected_errors + 1))
    assert calibration.size.factors[1] == pytest.approx(sorted(scores)[17])
    assert calibration.size.cases == 19
    assert calibration.without_guarantee().size.cases == 0
    assert parse_calibrations(serialize_calibrations([calibration])) == [calibration]


def test_too_few_or_partly_labeled_review_cases_give_an_estimate():
    partly_labeled = generate_batches(9, 0)
    partly_labeled[0]["label"][..., 0] = -1
    for review in ([], generate_batches(8, 0), partly_labeled):
        size = fit_calibration(review).size
        assert size.cases == 0
        assert min(size.factors) > 0
    assert fit_calibration(None).size is None


def test_class_that_no_calibration_case_has_gets_a_nonzero_width():
    zeros = torch.zeros(1, dtype=torch.float64)
    assert fit_conformal_sizes([CaseSizes(zeros, zeros, zeros, 64, False)] * 9).factors == [1]


def test_novelty_widens_the_interval_and_never_narrows_it():
    # Discounting moves class 2's probability of 0.42 towards 1/3, which alone would lower its expected error.
    opinion = SoftmaxHead()(torch.tensor([0.57, 0.01, 0.42]).log().view(1, 3, 1))
    errors = compute_expected_errors(DiscountedOpinion(opinion, torch.full((1, 1, 1), 20.0)))
    assert errors.tolist() == pytest.approx([1 / 3, 0.42])


def test_inference_in_chunks_gives_the_margins_that_evaluation_scores(monkeypatch):
    monkeypatch.setattr(logit_stream, "_MAX_BLOCK_LOGITS", 30)
    (batch,) = generate_batches(1, 0)
    size = SizeCalibration([0.5, 2.0], 0.9, 9)
    postprocessor = postprocessing.Postprocessor(head=SoftmaxHead(), calibration=Calibration(size=size))
    margins = postprocessor.compute_maps(batch["image"]).size_margins
    case = MetricInput(SoftmaxHead()(batch["image"]), batch["label"])
    assert margins.pixels == pytest.approx(size.compute_margins(measure_sizes(case).expected_errors).pixels)
    assert postprocessor.compute_maps(batch["image"], tile=True).size_margins == margins


def test_size_scores_report_coverage_and_relative_width():
    logits = 50 * torch.eye(3)[[0, 0, 0, 0, 1, 1, 1, 1, 2, 2]].T[None]
    label = torch.tensor([[[1, 1, 1, 1, 1, 1, 1, 1, 0, 2]]])
    metric = SizeScores([0, 3, 7], calibration=SizeCalibration([2.0, 1.5], 0.9, 9))
    metric.update(MetricInput(SoftmaxHead()(logits), label))
    expected = {"size_coverage_3": 0, "size_coverage_7": 1, "size_width_3": 4 / 8, "size_width_7": 3 / 1}
    assert metric.compute() == pytest.approx(expected | {"size_coverage": 0.5, "size_width": 1.75})
