"""The base class of the meta-policies that are trained on surrogate episodes.

One training run yields only a few dozen noisy rewards. At each update, these controllers therefore simulate
several short episodes: for each action they fit an affine transform of recent training logits under that
action's loss, and compute the reward of the transformed validation logits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from evseg.control.policy import PolicyController, validate_bounds
from evseg.control.schedules import TrainingProgress
from evseg.control.state import LogitSample
from evseg.losses import EvidentialLoss

_FIT_LOGIT_COUNT = 8192
_MIN_FIT_PIXEL_COUNT = 256
_MIN_KL_WEIGHT = 1e-8
_MIN_UPDATE_INTERVAL = 4
_LEARNING_RATE_DECAY = 2 / 3


def select_fit_sample(training: LogitSample) -> LogitSample:
    """Return the latest pixels, fewer with more classes, which bounds the time of an episode."""
    pixel_count = max(_MIN_FIT_PIXEL_COUNT, _FIT_LOGIT_COUNT // training.logits.shape[1])
    return LogitSample(training.logits[..., -pixel_count:], training.label[..., -pixel_count:])


class EpisodeController(PolicyController):
    """The action's first coordinate is log(lambda), and training uses the policy's mean action.

    Attributes:
        action_bounds: the range of each leading coordinate of the action.
    """

    def __init__(
        self,
        *,
        kl_weight: float,
        kl_bounds: Sequence[float],
        other_initial_actions: Sequence[float],
        decisions: int,
        learning_rate: float,
        **policy_arguments: Any,
    ) -> None:
        low, high = validate_bounds("kl_bounds", kl_bounds, kl_weight)
        self.action_bounds = [(math.log(max(low, _MIN_KL_WEIGHT)), math.log(high))]
        initial_action = torch.tensor([math.log(kl_weight), *other_initial_actions])
        super().__init__(kl_weight=kl_weight, initial_action=initial_action, action_std=1.0, **policy_arguments)
        self.decisions = decisions
        self.learning_rate = learning_rate
        self.optimizer = torch.optim.SGD(self.policy.parameters())

    def decode_kl_weight(self, action: Tensor) -> Tensor:
        return action[..., 0].clamp(*self.action_bounds[0]).exp()

    def compute_advantages(
        self, loss: EvidentialLoss, training: LogitSample, validation: LogitSample, mean: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return actions around ``mean``, and their advantages."""
        raise NotImplementedError

    def update_policy(
        self, progress: TrainingProgress, loss: EvidentialLoss, validate: Callable[[], LogitSample]
    ) -> None:
        update_interval = max(_MIN_UPDATE_INTERVAL, progress.total_steps // self.decisions)
        if progress.step == 0 or progress.step % update_interval:
            return
        training = self.training_state.gather_recent_samples(loss)
        validation = validate().drop_ignored(loss)
        if not (training.label.numel() and validation.label.numel() and training.logits.isfinite().all()):
            return
        terms = self.reward.compute_terms(loss.head(validation.logits), validation.label)
        self.record_reward(self.reward(terms), terms)
        state = self.training_state.compute_features(training, loss, progress.fraction)

        actions, advantages = self.compute_advantages(loss, training, validation, self.policy(state).detach())
        # The bias and the unit-norm features each change the output by the learning rate, so it is halved.
        self.optimizer.param_groups[0]["lr"] = self.learning_rate * (1 - _LEARNING_RATE_DECAY * progress.fraction) / 2
        self.apply_policy_gradient(state, actions, advantages)

        with torch.no_grad():
            # Outside the bounds all samples are clamped to one value and the gradient is 0, so project the mean.
            mean = self.policy(state)
            for index, bounds in enumerate(self.action_bounds):
                self.policy.heads.bias[index] += mean[index].clamp(*bounds) - mean[index]
            self.apply_action(self.policy(state))
