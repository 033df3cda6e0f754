"""The learning-rate schedule."""

from __future__ import annotations

from typing import Any

from ignite.engine import Engine, Events
from torch.optim import Optimizer


class LinearSchedule:
    """Linear warm-up and linear decay. The rate depends only on the step, so there is no state to checkpoint.

    Args:
        optimizer: its initial learning rates are the peaks.
        warmup: fraction of the run over which the rate rises from 0.
        final: the last rate, as a fraction of the peak.
    """

    def __init__(self, *, optimizer: Optimizer, warmup: float = 0.05, final: float = 0.0) -> None:
        self.optimizer = optimizer
        self.warmup = warmup
        self.final = final
        self.peak_rates = [group["lr"] for group in optimizer.param_groups]

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_STARTED, self)

    def __call__(self, engine: Any) -> None:
        progress = (engine.state.iteration - 0.5) / (engine.state.epoch_length * engine.state.max_epochs)
        if progress < self.warmup:
            factor = progress / self.warmup
        else:
            factor = self.final + (1 - self.final) * (1 - progress) / (1 - self.warmup)
        for group, peak_rate in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak_rate * factor
