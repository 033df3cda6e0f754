"""The subclasses of PolicyController, on fixed logits."""

import io
import math
from unittest.mock import Mock

import pytest
import torch

from evseg.control import LogitSample, PairedController, PaperController, Reward, SurrogateController, TrainingProgress
from evseg.control.surrogate import fit_logit_transforms
from evseg.losses import EvidentialLoss, MaskedKL
from evseg.networks import EvidentialHead
from evseg.utils.errors import UserError

LOSS = EvidentialLoss(head=EvidentialHead(), kl=MaskedKL())
OPTIMAL_KL_WEIGHT = 0.3


def generate_sample():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(1, 3, 512, generator=generator)
    return LogitSample(logits, (logits + torch.randn(logits.shape, generator=generator)).argmax(1, keepdim=True))


def run_controller(controller, steps_per_epoch=4, epochs=24, validate=generate_sample, steps=None):
    """Return the KL weight after each step."""
    sample = generate_sample()
    weights = []
    for step in steps or range(steps_per_epoch * epochs + 1):
        progress = TrainingProgress(step, steps_per_epoch, epochs)
        if step:
            controller.observe_step(progress, *sample, torch.tensor(0.5))
        controller.update_policy(progress, LOSS, validate)
        weights.append(controller.kl_weight)
    return weights


class QuadraticRewardController(SurrogateController):
    """Its episode rewards are noisy, with a maximum at OPTIMAL_KL_WEIGHT."""

    def simulate_episodes(self, loss, training, validation, actions):
        noise = 0.003 * torch.randn(len(actions), generator=self.generator)
        return -0.02 * (self.decode_kl_weight(actions) / OPTIMAL_KL_WEIGHT).log().square() + noise


@pytest.mark.parametrize("initial_weight", [0.01, 8.0])
@pytest.mark.parametrize("is_learning", [True, False])
def test_policy_converges_to_the_optimal_weight_only_with_a_positive_learning_rate(initial_weight, is_learning):
    options = {} if is_learning else {"learning_rate": 0.0}
    final_weight = run_controller(QuadraticRewardController(classes=3, kl_weight=initial_weight, **options))[-1]
    assert (abs(math.log(final_weight / OPTIMAL_KL_WEIGHT)) < math.log(1.6)) == is_learning


def test_high_kl_weight_lowers_the_fitted_logit_shift():
    shifts = fit_logit_transforms(LOSS, generate_sample(), torch.tensor([0.01, 5.0]), torch.ones(2, 3))[:, 2]
    assert shifts[1] < shifts[0] - 0.2


def test_surrogate_episodes_reduce_an_excessive_kl_weight():
    assert run_controller(SurrogateController(classes=3, kl_weight=10.0, decisions=8))[-1] < 1


def test_paper_controller_has_the_published_initial_values_and_reward_interval():
    controller = PaperController(classes=3)
    assert controller.requires_validation
    assert controller.kl_weight == 5.0
    assert controller.prior.tolist() == [1.5] * 3
    validate = Mock(side_effect=generate_sample)
    weights = run_controller(controller, epochs=9, validate=validate)
    assert validate.call_count == 4
    assert len(set(weights)) == 10
    assert all(0 < weight < 10 for weight in weights)
    assert controller.reward_metrics["reward"] == 0


def test_paper_controller_shifts_towards_rewarded_actions():
    class NegativeWeightReward(Reward):
        def __call__(self, *_):
            return -controller.kl_weight

    reward = NegativeWeightReward()
    controller = PaperController(classes=3, interval=1, delta=False, learning_rate=0.02, reward=reward)
    assert sum(run_controller(controller, 1, 80)[-10:]) / 10 < 3.5


@pytest.mark.parametrize("controller_class", [PaperController, SurrogateController, PairedController])
def test_restored_controller_continues_identically(controller_class):
    controller = controller_class(classes=3)
    run_controller(controller, epochs=3, steps=range(7))
    checkpoint = io.BytesIO()
    torch.save(controller.state_dict(), checkpoint)
    checkpoint.seek(0)
    restored = controller_class(classes=3, seed=1)
    restored.load_state_dict(torch.load(checkpoint, weights_only=True))
    expected = run_controller(controller, epochs=3, steps=range(7, 13))
    assert run_controller(restored, epochs=3, steps=range(7, 13)) == expected
    assert restored.state_dict()["report"] == controller.reward_metrics


def test_kl_weight_outside_its_bounds_is_rejected():
    with pytest.raises(UserError, match="within controller::kl_bounds"):
        SurrogateController(classes=2, kl_weight=20.0)
