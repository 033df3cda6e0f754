"""Stops a run that has diverged."""

from __future__ import annotations

from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import IterationEvents

from evseg.utils import distributed
from evseg.utils.errors import UserError


class FiniteLossHandler:
    """Raises after the last step of an epoch in which the loss or the weights became NaN or infinite.

    This precedes every ``EPOCH_COMPLETED`` handler, so nothing from that epoch is recorded or saved.
    """

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._reset_sum)
        engine.add_event_handler(IterationEvents.LOSS_COMPLETED, self._accumulate_loss)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._check_finite)

    def _reset_sum(self, engine: Any) -> None:
        self._loss_sum = torch.zeros((), device=engine.state.device)

    def _accumulate_loss(self, engine: Any) -> None:
        self._loss_sum += engine.state.output["loss"].detach().as_subclass(torch.Tensor)

    def _check_finite(self, engine: Any) -> None:
        if engine.state.iteration % engine.state.epoch_length:
            return
        sums = [tensor.sum() for tensor in engine.network.state_dict().values() if tensor.is_floating_point()]
        is_finite = bool(torch.stack([self._loss_sum, *sums]).isfinite().all())
        if not all(distributed.all_gather_object(is_finite)):
            raise UserError(
                f"The loss is not finite in epoch {engine.state.epoch}. The previous checkpoint is intact. "
                "Resume from it with a lower --learning_rate."
            )
