"""Connects a controller to a trainer and its loss."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from ignite.engine import Engine, Events
from monai.engines import IterationEvents
from monai.inferers import SimpleInferer
from torch import Tensor, nn

from evseg.control import Controller, LogitSample, TrainingProgress
from evseg.data.loaders import Batch
from evseg.engines.evaluator import stream_logits
from evseg.losses import EvidentialLoss
from evseg.utils import distributed
from evseg.utils.errors import UserError

_PIXELS_PER_BATCH = 2048


def _get_progress(engine: Any) -> TrainingProgress:
    return TrainingProgress(engine.state.iteration, engine.state.epoch_length, engine.state.max_epochs)


def get_controller_metrics(loss: EvidentialLoss, controller: Controller, class_count: int) -> dict[str, float]:
    """Return the KL weight and prior that are in effect, and the last reward with its terms (NaN if undefined)."""
    prior = [1.0] * class_count if loss.prior is None else loss.prior.tolist()
    metrics = {"kl_weight": float(loss.kl_weight)} | {f"prior_{index}": value for index, value in enumerate(prior)}
    if controller.noise_rate is not None:
        metrics["noise_rate"] = loss.noise_rate
    return metrics | {name: math.nan if value is None else value for name, value in controller.reward_metrics.items()}


class ControllerHandler:
    """Passes each training step to the controller, and sets the loss's ``kl_weight``, ``prior`` and ``noise_rate``.

    At the end of each epoch, ``engine.state.metrics`` holds ``kl_weight``, ``prior_<class>``, ``reward`` and its terms.

    Args:
        controller: a controller of :mod:`evseg.control`.
        loss: the trainer's loss.
        network: the network being trained.
        validation: batches with ``image`` and ``label`` for the reward; required by a learning controller.
            Never the test cases.
        inferer: runs the network on the validation batches.
        batches: the number of validation batches per reward, over all ranks.
    """

    def __init__(
        self,
        *,
        controller: Controller,
        loss: EvidentialLoss,
        network: nn.Module,
        validation: Iterable[Batch] | None = None,
        inferer: Callable[..., Tensor] | None = None,
        batches: int = 12,
    ) -> None:
        if validation is None and controller.requires_validation:
            raise UserError(
                f"ControllerHandler requires validation for {type(controller).__name__}, which learns from a "
                "validation reward. Set validation to a data loader of held-out cases."
            )
        if loss.noise_rate and controller.noise_rate is not None:
            raise UserError(
                f"loss::noise_rate={loss.noise_rate} has no effect, since {type(controller).__name__} sets it. "
                "Remove it, or add --method fixed."
            )
        self.controller = controller
        self.loss = loss
        self.network = network
        self.validation = () if validation is None else validation
        self.inferer = inferer or SimpleInferer()
        self.local_batch_count = len(distributed.shard(range(batches)))
        self._applied_prior: Tensor | None = None
        self._class_count = 0

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._initialize_policy)
        engine.add_event_handler(Events.ITERATION_STARTED, self._configure_loss)
        engine.add_event_handler(IterationEvents.LOSS_COMPLETED, self._observe_step)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._update_policy)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._publish_metrics)

    def _sample_validation_logits(self) -> LogitSample:
        batches = islice(self.validation, self.local_batch_count)
        outputs = stream_logits(batches, self.network, self.inferer)
        samples = (LogitSample.subsample(logits, label, _PIXELS_PER_BATCH) for logits, label in outputs)
        return LogitSample.all_gather(samples)

    def _initialize_policy(self, engine: Engine) -> None:
        if engine.state.iteration == 0:
            self._update_policy(engine)

    def _configure_loss(self, engine: Any) -> None:
        self.loss.kl_weight = self.controller.get_kl_weight(_get_progress(engine))
        if self.controller.noise_rate is not None:
            self.loss.noise_rate = self.controller.noise_rate
        prior = self.controller.prior
        if prior is not self._applied_prior:
            self._applied_prior = prior
            self.loss.prior = None if prior is None else prior.to(engine.state.device)

    def _observe_step(self, engine: Any) -> None:
        output = engine.state.output
        self._class_count = self.loss.head.classes or output["pred"].shape[1]
        self.controller.observe_step(_get_progress(engine), output["pred"], output["label"], output["loss"])

    def _update_policy(self, engine: Engine) -> None:
        previous_prior = self.controller.prior
        self.controller.update_policy(_get_progress(engine), self.loss, self._sample_validation_logits)
        if distributed.get_world_size() > 1 and self.controller.prior is not previous_prior:
            self.controller.load_state_dict(distributed.all_gather_object(self.controller.state_dict())[0])

    def _publish_metrics(self, engine: Any) -> None:
        if engine.state.iteration % engine.state.epoch_length == 0:
            engine.state.metrics.update(get_controller_metrics(self.loss, self.controller, self._class_count))
