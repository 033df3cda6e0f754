"""The default meta-policy, whose surrogate episodes vary one coordinate of the action at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from evseg.control.episodes import EpisodeController, select_fit_sample
from evseg.control.reward import Reward
from evseg.control.state import FEATURES, LogitSample, compute_balanced_indices
from evseg.dirichlet import MarginDirichlet
from evseg.losses import EvidentialLoss
from evseg.utils.errors import UserError

_NOISE_RATE_UNIT = 0.1
_PRIOR_EXPONENT_UNIT = 0.1
_MAX_PRIOR_EXPONENT = 1.0
_BISECTION_STEPS = 7
_FIRST_BISECTION_STEP = (0.5, 2.0)
"""Of the log contrast and the level shift. The search covers twice these values in each direction."""

_REWARD_NOISE = 0.01
"""Added to the difference of a pair's rewards, so that much smaller differences give small advantages."""


def _transform_logits(logits: Tensor, parameters: Tensor) -> Tensor:
    """Scale the deviations from the mean logit by ``exp(parameters[0])``, and add ``parameters[1]`` to the mean."""
    level = logits.mean(1, keepdim=True)
    return parameters[0].exp() * (logits - level) + level + parameters[1]


class PairedController(EpisodeController):
    """evseg's default controller, for ``margin`` evidence. It sets lambda, the label noise rate and the class prior.

    Each coordinate of the action has its own pair of episodes, so that it receives no credit for another's effect.
    The prior is a power of the loss's class frequencies, and is uniform if the loss has no ``class_counts``.

    Args:
        classes: number of classes.
        kl_weight: the initial lambda. The initial noise rate is 0, and the initial prior is uniform.
        decisions: number of policy updates in a run.
        reward: the weights of the reward terms; by default the paper's, plus ``nll`` and ``vacuity``.
        features: the state features that the policy observes.
        kl_bounds: the range of lambda.
        prior_bounds: the range of each class's prior.
        max_noise_rate: the upper bound of the noise rate.
        ramp: as for :class:`Controller`. The policy is also updated during the ramp.
        learning_rate: the maximum change of log(lambda) in one update. It decays to a third over the run.
        seed: seed of the policy's initial weights.
    """

    def __init__(
        self,
        *,
        classes: int,
        kl_weight: float = 1.0,
        decisions: int = 24,
        reward: Reward | None = None,
        features: Sequence[str] = FEATURES,
        kl_bounds: Sequence[float] = (0.01, 10.0),
        prior_bounds: Sequence[float] = (1.0, 100.0),
        max_noise_rate: float = 0.6,
        ramp: float = 0.3,
        learning_rate: float = 1.0,
        seed: int = 0,
    ) -> None:
        if not 0 <= max_noise_rate < 1:
            raise UserError(f"controller::max_noise_rate must be in [0, 1); got {max_noise_rate}.")
        self._log_frequency = torch.zeros(classes)
        super().__init__(
            kl_weight=kl_weight,
            ramp=ramp,
            kl_bounds=kl_bounds,
            other_initial_actions=[0.0, 0.0],
            prior_bounds=prior_bounds,
            reward=reward or Reward(nll=1.0, vacuity=1.0),
            features=features,
            decisions=decisions,
            learning_rate=learning_rate,
            seed=seed,
        )
        max_prior_action = _MAX_PRIOR_EXPONENT / _PRIOR_EXPONENT_UNIT
        self.action_bounds += [(0.0, max_noise_rate / _NOISE_RATE_UNIT), (-max_prior_action, max_prior_action)]
        self.noise_rate = 0.0

    def decode_noise_rate(self, action: Tensor) -> Tensor:
        return _NOISE_RATE_UNIT * action[..., 1].clamp(*self.action_bounds[1])

    def decode_prior(self, action: Tensor) -> Tensor:
        log_prior = _PRIOR_EXPONENT_UNIT * action[..., 2:] * self._log_frequency
        return (log_prior - log_prior.amin(-1, keepdim=True)).exp().clamp(*self.prior_bounds)

    def apply_action(self, action: Tensor) -> None:
        super().apply_action(action)
        self.noise_rate = round(float(self.decode_noise_rate(action)), 6)

    def compute_advantages(
        self, loss: EvidentialLoss, training: LogitSample, validation: LogitSample, mean: Tensor
    ) -> tuple[Tensor, Tensor]:
        offsets = self.action_std * torch.eye(len(mean))
        # With other evidence the prior enters the KL, not the fit, so it does not weight the classes.
        if loss.log_frequency is not None and isinstance(loss.head(validation.logits), MarginDirichlet):
            self._log_frequency = loss.log_frequency.cpu().flatten()
            indices = compute_balanced_indices(validation.label.flatten())
            validation = LogitSample(validation.logits[..., indices], validation.label[..., indices])
        else:
            offsets = offsets[:-1]
        actions = mean + torch.cat([offsets, -offsets])
        upper_rewards, lower_rewards = self.simulate_episodes(loss, training, validation, actions).chunk(2)
        differences = upper_rewards - lower_rewards
        # The policy gradient is a mean over all pairs, of which only one moves each coordinate.
        advantages = len(offsets) * differences / (differences.abs() + _REWARD_NOISE)
        return actions, torch.cat([advantages, -advantages])

    def simulate_episodes(
        self, loss: EvidentialLoss, training: LogitSample, validation: LogitSample, actions: Tensor
    ) -> Tensor:
        """Return the reward of each action."""
        sample = select_fit_sample(training)

        def compute_action_loss(parameters: Tensor, kl_weight: Tensor, noise_rate: Tensor) -> Tensor:
            logits = _transform_logits(sample.logits, parameters)
            return loss.compute_loss(logits, sample.label, kl_weight, self.prior, noise_rate)

        loss_arguments = (self.decode_kl_weight(actions), self.decode_noise_rate(actions))
        transforms = torch.zeros(len(actions), len(_FIRST_BISECTION_STEP), requires_grad=True)
        for step in range(_BISECTION_STEPS):
            losses = torch.vmap(compute_action_loss)(transforms, *loss_arguments)
            (gradient,) = torch.autograd.grad(losses.sum(), transforms)
            transforms = transforms - gradient.sign() * torch.tensor(_FIRST_BISECTION_STEP) / 2**step

        # At the optimum, the logits cancel a change of the prior, so its effect needs no fit.
        assert self.prior is not None
        log_ratios = (self.prior / self.decode_prior(actions)).log()
        class_shifts = log_ratios - log_ratios.mean(1, keepdim=True)
        all_terms = [
            self.reward.compute_terms(
                loss.head(_transform_logits(validation.logits, parameters) + shifts[:, None]), validation.label
            )
            for parameters, shifts in zip(transforms.detach(), class_shifts, strict=True)
        ]
        return torch.tensor([self.reward(terms, *all_terms) for terms in all_terms])

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"noise_rate": self.noise_rate}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.noise_rate = state["noise_rate"]
