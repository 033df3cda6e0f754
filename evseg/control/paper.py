"""The Meta-Policy Controller as published (Yang, Ma and Chen, arXiv:2510.08938)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from evseg.control.policy import PolicyController, validate_bounds
from evseg.control.reward import Reward, RewardTerms
from evseg.control.schedules import TrainingProgress
from evseg.control.state import FEATURES, LogitSample
from evseg.losses import EvidentialLoss

_LOGIT_EPSILON = 1e-6
_BASELINE_DECAY = 0.9
_BASELINE_UPDATE_WEIGHT = 0.1


class PaperController(PolicyController):
    """Samples an action each epoch, and learns from one validation reward every ``interval`` epochs.

    Args:
        classes: number of classes; each has a prior.
        kl_weight: the initial lambda. The default is the midpoint of its bounds, as is the initial prior.
        interval: number of epochs between rewards.
        reward: the weights of the reward terms; the paper's by default.
        delta: if True, reward the change since the previous reward (the paper's Eq. 6); if False, the
            absolute value (its Algorithm 1).
        features: the state features that the policy observes.
        kl_bounds: the range of lambda's sigmoid.
        prior_bounds: the range of the prior's sigmoid.
        action_std: the Gaussian's standard deviation, before the sigmoids. The paper specifies no distribution.
        learning_rate: learning rate of the policy's Adam optimizer.
        seed: seed of the policy's initial weights and action samples.
    """

    def __init__(
        self,
        *,
        classes: int,
        kl_weight: float = 5.0,
        interval: int = 3,
        reward: Reward | None = None,
        delta: bool = True,
        features: Sequence[str] = FEATURES,
        kl_bounds: Sequence[float] = (0.0, 10.0),
        prior_bounds: Sequence[float] = (1.0, 2.0),
        action_std: float = 0.3,
        learning_rate: float = 1e-3,
        seed: int = 0,
    ) -> None:
        self.kl_bounds = validate_bounds("kl_bounds", kl_bounds, kl_weight)
        low, high = self.kl_bounds
        initial_action = torch.zeros(1 + classes)
        initial_action[0] = torch.tensor((kl_weight - low) / (high - low)).logit(_LOGIT_EPSILON)
        super().__init__(
            kl_weight=kl_weight,
            ramp=0.0,
            initial_action=initial_action,
            prior_bounds=prior_bounds,
            reward=reward or Reward(),
            features=features,
            action_std=action_std,
            seed=seed,
        )
        self.interval = interval
        self.delta = delta
        self.optimizer = torch.optim.Adam(self.policy.parameters(), learning_rate)
        self.episode: dict[str, Any] = {"states": [], "actions": [], "terms": None, "baseline": None}

    def decode_kl_weight(self, action: Tensor) -> Tensor:
        low, high = self.kl_bounds
        return low + (high - low) * action[..., 0].sigmoid()

    def update_policy(
        self, progress: TrainingProgress, loss: EvidentialLoss, validate: Callable[[], LogitSample]
    ) -> None:
        epoch, step_in_epoch = divmod(progress.step, progress.steps_per_epoch)
        if step_in_epoch:
            return
        if epoch % self.interval == 0:
            logits, label = validate().drop_ignored(loss)
            self._finish_episode(self.reward.compute_terms(loss.head(logits), label))
        if progress.step:
            training_sample = self.training_state.gather_recent_samples(loss)
            state = self.training_state.compute_features(training_sample, loss, progress.fraction)
        else:
            state = torch.zeros(len(FEATURES))
        mean = self.policy(state).detach()
        action = mean + self.action_std * torch.randn(mean.shape, generator=self.generator)
        self.episode["states"].append(state)
        self.episode["actions"].append(action)
        self.apply_action(action)

    def _finish_episode(self, terms: RewardTerms) -> None:
        """Reward the actions since the previous validation, and start a new episode."""
        previous_terms = self.episode["terms"]
        baseline = self.episode["baseline"]
        if previous_terms is not None:
            if self.delta:
                reward = self.reward(terms, previous_terms) - self.reward(previous_terms, terms)
            else:
                reward = self.reward(terms)
            if baseline is None:
                baseline = 0.0 if self.delta else self.reward(previous_terms)
            states = torch.stack(self.episode["states"])
            actions = torch.stack(self.episode["actions"])
            self.apply_policy_gradient(states, actions, torch.tensor(reward - baseline))
            baseline = _BASELINE_DECAY * baseline + _BASELINE_UPDATE_WEIGHT * reward
            self.record_reward(reward, terms)
        self.episode = {"states": [], "actions": [], "terms": terms, "baseline": baseline}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"episode": self.episode}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.episode = state["episode"]
