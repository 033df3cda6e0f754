"""The meta-policy network, and the base class of the learned controllers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from evseg.control.reward import Reward, RewardTerms
from evseg.control.schedules import Controller, TrainingProgress
from evseg.control.state import FEATURES, TrainingState
from evseg.utils.errors import UserError


class Policy(nn.Module):
    """State -> 128 -> 64 -> the mean of a Gaussian over the raw action, which starts with the KL weight.

    The hidden features have unit norm and the output weights are initialized to zero, so the initial output is
    ``initial_action`` in every state, and a gradient step changes the output by a known amount.
    """

    def __init__(self, initial_action: Tensor) -> None:
        super().__init__()
        self.shared = nn.Sequential(nn.Linear(len(FEATURES), 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU())
        self.heads = nn.Linear(64, len(initial_action))
        with torch.no_grad():
            self.heads.weight.zero_()
            self.heads.bias.copy_(initial_action)

    def forward(self, state: Tensor) -> Tensor:
        return self.heads(nn.functional.normalize(self.shared(state), dim=-1))


def validate_bounds(option: str, bounds: Sequence[float], kl_weight: float | None = None) -> tuple[float, float]:
    """Return ``(low, high)``, after checking that the interval is valid and contains ``kl_weight``."""
    if len(bounds) != 2 or not 0 <= bounds[0] < bounds[1]:
        raise UserError(f"{option} must be [low, high] with 0 <= low < high; got {bounds}.")
    low, high = bounds
    if kl_weight is not None and not (kl_weight > 0 and low <= kl_weight <= high):
        raise UserError(f"kl_weight {kl_weight} must be positive and within controller::{option} {list(bounds)}.")
    return low, high


class PolicyController(Controller):
    """A Gaussian policy over the KL weight and the prior, trained with REINFORCE."""

    requires_validation = True
    optimizer: torch.optim.Optimizer

    def __init__(
        self,
        *,
        kl_weight: float,
        ramp: float,
        initial_action: Tensor,
        prior_bounds: Sequence[float],
        reward: Reward,
        features: Sequence[str],
        action_std: float,
        seed: int,
    ) -> None:
        super().__init__(kl_weight=kl_weight, ramp=ramp)
        self.prior_bounds = validate_bounds("prior_bounds", prior_bounds)
        self.reward = reward
        self.action_std = action_std
        self.training_state = TrainingState(features)
        self.training_state.update_average("kl_weight", kl_weight)
        self.generator = torch.Generator().manual_seed(seed)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.policy = Policy(initial_action)
        self.prior = self.decode_prior(initial_action)
        term_names = ["accuracy", "ece", "mue", "nll"] + ["vacuity"] * bool(reward.vacuity)
        self.record_reward(None, dict.fromkeys(term_names))

    def decode_kl_weight(self, action: Tensor) -> Tensor:
        raise NotImplementedError

    def decode_prior(self, action: Tensor) -> Tensor:
        low, high = self.prior_bounds
        return low + (high - low) * action[..., 1:].sigmoid()

    def apply_action(self, action: Tensor) -> None:
        self.kl_weight = float(self.decode_kl_weight(action))
        self.prior = self.decode_prior(action)
        self.training_state.update_average("kl_weight", self.kl_weight)

    def record_reward(self, reward: float | None, terms: RewardTerms) -> None:
        self.reward_metrics = {"reward": reward} | {f"reward_{name}": value for name, value in terms.items()}
        if terms["accuracy"] is not None:
            self.training_state.update_average("val_accuracy", terms["accuracy"])

    def apply_policy_gradient(self, states: Tensor, actions: Tensor, advantages: Tensor) -> None:
        """Run one REINFORCE step for ``actions`` of shape ``(n, 1 + classes)``."""
        distribution = torch.distributions.Normal(self.policy(states), self.action_std)
        log_probability = distribution.log_prob(actions).sum(-1)
        self.optimizer.zero_grad()
        (-advantages * log_probability).mean().backward()
        self.optimizer.step()

    def observe_step(self, progress: TrainingProgress, logits: Tensor, label: Tensor, loss_value: Tensor) -> None:
        self.training_state.observe_step(progress.step, logits, label, loss_value)

    def _get_stateful_components(self) -> dict[str, Any]:
        return {"policy": self.policy, "optimizer": self.optimizer, "training": self.training_state}

    def state_dict(self) -> dict[str, Any]:
        states = {name: component.state_dict() for name, component in self._get_stateful_components().items()}
        return super().state_dict() | states | {"generator": self.generator.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for name, component in self._get_stateful_components().items():
            component.load_state_dict(state[name])
        self.generator.set_state(state["generator"])
