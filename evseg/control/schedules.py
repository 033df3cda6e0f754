"""The controller interface, and the two fixed schedules."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from evseg.control.state import LogitSample
from evseg.losses import EvidentialLoss
from evseg.utils.errors import UserError


@dataclass(frozen=True)
class TrainingProgress:
    """The progress of a run after ``step`` optimizer steps."""

    step: int
    steps_per_epoch: int
    epochs: int

    @property
    def total_steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def fraction(self) -> float:
        return self.step / self.total_steps


class Controller:
    """A constant KL weight and a uniform prior; the base class of all controllers.

    Args:
        kl_weight: lambda.
        ramp: fraction of the run over which the applied weight increases linearly from 0, so that the
            network learns to produce evidence before incorrect evidence is penalized.

    Attributes:
        prior: the Dirichlet prior of each class, or None for all ones.
        noise_rate: the loss's ``noise_rate``, or None if this controller does not set it.
        reward_metrics: the latest reward and its terms. An undefined value is None.
    """

    noise_rate: float | None = None
    requires_validation: ClassVar[bool] = False
    """Whether :meth:`update_policy` calls ``validate``."""

    def __init__(self, *, kl_weight: float, ramp: float = 0.0) -> None:
        if kl_weight < 0:
            raise UserError(f"kl_weight must not be negative; got {kl_weight}.")
        self.kl_weight = kl_weight
        self.ramp = ramp
        self.prior: Tensor | None = None
        self.reward_metrics: dict[str, float | None] = {"reward": None}

    def get_kl_weight(self, progress: TrainingProgress) -> float:
        """Return the KL weight to apply at this step."""
        ramp_factor = min(1.0, progress.fraction / self.ramp) if self.ramp else 1.0
        return self.kl_weight * ramp_factor

    def observe_step(self, progress: TrainingProgress, logits: Tensor, label: Tensor, loss_value: Tensor) -> None:
        """Record a training step, without synchronizing with the device."""

    def update_policy(
        self, progress: TrainingProgress, loss: EvidentialLoss, validate: Callable[[], LogitSample]
    ) -> None:
        """Update ``kl_weight`` and ``prior`` if an update is due. Called before the first step and after each step."""

    def state_dict(self) -> dict[str, Any]:
        return {"kl_weight": self.kl_weight, "prior": self.prior, "report": self.reward_metrics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.kl_weight = state["kl_weight"]
        self.prior = state["prior"]
        self.reward_metrics = state["report"]


class Annealed(Controller):
    """``kl_weight * min(1, epoch / ramp_epochs)`` (Sensoy et al.). A shorter run reaches ``kl_weight`` at its end."""

    def __init__(self, *, kl_weight: float = 1.0, ramp_epochs: int = 10) -> None:
        super().__init__(kl_weight=kl_weight)
        self.ramp_epochs = ramp_epochs

    def get_kl_weight(self, progress: TrainingProgress) -> float:
        ramp_steps = progress.steps_per_epoch * min(self.ramp_epochs, progress.epochs)
        return self.kl_weight * (min(1.0, progress.step / ramp_steps) if ramp_steps else 1.0)
