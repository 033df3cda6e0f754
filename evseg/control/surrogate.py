"""A meta-policy whose surrogate episodes sample all coordinates of the action together."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from evseg.control.episodes import EpisodeController, select_fit_sample
from evseg.control.reward import Reward
from evseg.control.state import FEATURES, LogitSample
from evseg.losses import EvidentialLoss

_FIT_STEPS = 8
_FIT_LEARNING_RATE = 0.3
_FIT_BETAS = (0.5, 0.9)

# The transform's parameters are scaled so that one learning rate suits all of them.
_SHARED_PARAMETER_COUNT = 3
_CONTRAST_GAIN = 0.4
_MEAN_SCALE_GAIN = 0.5
_SHIFT_GAIN = 2
_CLASS_SHIFT_GAIN = 0.3

_INITIAL_PRIOR_LOGIT = -4.0
_REWARD_NOISE = 2e-3
"""Added to the standard deviation of the rewards, so that much smaller differences give small advantages."""


def _transform_logits(logits: Tensor, parameters: Tensor) -> Tensor:
    """Scale the mean over classes and the deviations from it separately, then add a shared and a per-class shift.

    The mean determines the vacuity, so its separate scale lets the transform change how vacuity ranks the pixels.
    """
    mean = logits.mean(1, keepdim=True)
    contrast = (_CONTRAST_GAIN * parameters[0]).exp()
    mean_scale = 1 + _MEAN_SCALE_GAIN * parameters[1]
    shift = _SHIFT_GAIN * parameters[2]
    class_shifts = _CLASS_SHIFT_GAIN * parameters[_SHARED_PARAMETER_COUNT:, None]
    return contrast * (logits - mean) + mean_scale * mean + shift + class_shifts


def fit_logit_transforms(loss: EvidentialLoss, sample: LogitSample, kl_weights: Tensor, priors: Tensor) -> Tensor:
    """Fit :func:`_transform_logits` under each action's loss, and return the parameters ``(actions, 3 + classes)``."""

    def compute_action_loss(parameters: Tensor, kl_weight: Tensor, prior: Tensor) -> Tensor:
        return loss.compute_loss(_transform_logits(sample.logits, parameters), sample.label, kl_weight, prior)

    action_count, class_count = priors.shape
    parameters = torch.zeros(action_count, _SHARED_PARAMETER_COUNT + class_count, requires_grad=True)
    optimizer = torch.optim.Adam([parameters], betas=_FIT_BETAS)
    for step in range(_FIT_STEPS):
        optimizer.param_groups[0]["lr"] = _FIT_LEARNING_RATE * (1 - step / _FIT_STEPS)
        optimizer.zero_grad()
        torch.vmap(compute_action_loss)(parameters, kl_weights, priors).sum().backward()
        optimizer.step()
    return parameters.detach()


class SurrogateController(EpisodeController):
    """Sets lambda and the KL's prior, for ``exp``, ``softplus`` and ``relu`` evidence.

    Args:
        classes: number of classes; each has a prior.
        kl_weight: the initial lambda. The initial prior is slightly above its lower bound.
        decisions: number of policy updates in a run.
        actions: number of surrogate episodes for each update, in antithetic pairs.
        reward: the weights of the reward terms; by default the paper's, plus the log-likelihood.
        features: the state features that the policy observes.
        kl_bounds: the range of lambda.
        prior_bounds: the range of each class's prior.
        ramp: as for :class:`Controller`. The policy is also updated during the ramp.
        learning_rate: the approximate maximum change of log(lambda) in one update. It decays to a third over the run.
        seed: seed of the policy's initial weights and action samples.
    """

    def __init__(
        self,
        *,
        classes: int,
        kl_weight: float = 0.1,
        decisions: int = 24,
        actions: int = 8,
        reward: Reward | None = None,
        features: Sequence[str] = FEATURES,
        kl_bounds: Sequence[float] = (0.01, 10.0),
        prior_bounds: Sequence[float] = (1.0, 2.0),
        ramp: float = 0.3,
        learning_rate: float = 1.2,
        seed: int = 0,
    ) -> None:
        super().__init__(
            kl_weight=kl_weight,
            ramp=ramp,
            kl_bounds=kl_bounds,
            other_initial_actions=[_INITIAL_PRIOR_LOGIT] * classes,
            prior_bounds=prior_bounds,
            reward=reward or Reward(nll=1.0),
            features=features,
            decisions=decisions,
            learning_rate=learning_rate,
            seed=seed,
        )
        self.pair_count = max(1, actions // 2)

    def compute_advantages(
        self, loss: EvidentialLoss, training: LogitSample, validation: LogitSample, mean: Tensor
    ) -> tuple[Tensor, Tensor]:
        noise = torch.randn(self.pair_count, len(mean), generator=self.generator)
        actions = mean + self.action_std * torch.cat([noise, -noise])
        rewards = self.simulate_episodes(loss, training, validation, actions)
        return actions, (rewards - rewards.mean()) / (rewards.std() + _REWARD_NOISE)

    def simulate_episodes(
        self, loss: EvidentialLoss, training: LogitSample, validation: LogitSample, actions: Tensor
    ) -> Tensor:
        """Return the reward of each action."""
        transforms = fit_logit_transforms(
            loss, select_fit_sample(training), self.decode_kl_weight(actions), self.decode_prior(actions)
        )
        all_terms = [
            self.reward.compute_terms(loss.head(_transform_logits(validation.logits, parameters)), validation.label)
            for parameters in transforms
        ]
        return torch.tensor([self.reward(terms, *all_terms) for terms in all_terms])
