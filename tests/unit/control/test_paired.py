"""PairedController, on logits whose label distribution is known."""

import pytest
import torch

from evseg.control import LogitSample, PairedController, TrainingProgress
from evseg.losses import EvidentialLoss, MaskedKL
from evseg.networks import EvidentialHead
from evseg.utils.errors import UserError

CLASS_COUNT = 4
DECISION_COUNT = 8


def generate_sample(seed, noise_rate=0.0, class_shifts=0.0):
    """The labels follow ``softmax(logits + class_shifts)``, and a fraction ``noise_rate`` is redrawn uniformly."""
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(2048, CLASS_COUNT, generator=generator)
    probability = (1 - noise_rate) * (logits + class_shifts).softmax(1) + noise_rate / CLASS_COUNT
    return LogitSample(logits.T[None], torch.multinomial(probability, 1, generator=generator).T[None])


def run_controller(training, validation, class_counts=None, activation="margin", **options):
    loss = EvidentialLoss(head=EvidentialHead(activation=activation), kl=MaskedKL(), class_counts=class_counts)
    controller = PairedController(classes=CLASS_COUNT, decisions=DECISION_COUNT, **options)
    controller.training_state.recent_samples.append(training)
    for epoch in range(1, DECISION_COUNT + 1):
        controller.update_policy(TrainingProgress(4 * epoch, 4, DECISION_COUNT), loss, lambda: validation)
    return controller


@pytest.mark.parametrize("noise_rate", [0.0, 0.3])
def test_noise_rate_converges_to_that_of_the_training_labels(noise_rate):
    controller = run_controller(generate_sample(0, noise_rate), generate_sample(1))
    assert controller.noise_rate == pytest.approx(noise_rate, abs=0.05)
    assert controller.prior.tolist() == [1.0] * CLASS_COUNT

    restored = PairedController(classes=CLASS_COUNT)
    restored.load_state_dict(controller.state_dict())
    assert restored.noise_rate == controller.noise_rate


def test_prior_rises_for_frequent_classes_if_validation_predictions_favor_them():
    class_counts = [1000, 100, 30, 10]
    log_frequency = torch.tensor(class_counts).log()
    logits, label = generate_sample(1)
    validation = LogitSample(logits + 0.5 * log_frequency[:, None], label)
    controller = run_controller(generate_sample(0, class_shifts=log_frequency), validation, class_counts)
    assert (controller.prior.diff() < 0).all()
    assert controller.prior[0] > 3
    assert run_controller(generate_sample(0), validation, class_counts, "exp").prior.tolist() == [1.0] * CLASS_COUNT


def test_kl_weight_converges_from_both_bounds():
    low, high = (
        run_controller(generate_sample(0), generate_sample(1), kl_weight=kl_weight, learning_rate=1.5).kl_weight
        for kl_weight in (0.1, 10.0)
    )
    assert 0.1 < low < 3
    assert 0.5 < high / low < 2


def test_noise_rate_bound_of_one_is_rejected():
    with pytest.raises(UserError, match="max_noise_rate"):
        PairedController(classes=2, max_noise_rate=1.0)
