"""Trains one network to reproduce the mean prediction of several."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from ignite.engine import Engine
from monai.engines import IterationEvents
from torch import Tensor, nn

from evseg.losses.evidential import compute_weighted_mean
from evseg.networks.heads import SoftmaxHead
from evseg.utils.labels import IGNORE_INDEX


class DistillationHandler:
    """Replaces a fraction of the trainer's loss with the cross-entropy against a teacher, on the same augmented batch.

    One teacher is selected per step, round-robin. The cross-entropy is linear in its target, so on average this fits
    their mean probability, at the cost of one forward pass for each step.

    Args:
        teachers: trained networks, in evaluation mode.
        head: converts logits to an opinion.
        inferer: applies a teacher to a batch.
        weight: the fraction of the loss, from 0 to 1.
    """

    def __init__(
        self, *, teachers: Sequence[nn.Module], head: SoftmaxHead, inferer: Callable[..., Tensor], weight: float
    ) -> None:
        self.teachers = teachers
        self.head = head
        self.inferer = inferer
        self.weight = weight

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(IterationEvents.LOSS_COMPLETED, self._add_distillation_loss)

    def _add_distillation_loss(self, engine: Any) -> None:
        output = engine.state.output
        teacher = self.teachers[engine.state.iteration % len(self.teachers)]
        with torch.no_grad():
            target = self.head(self.inferer(output["image"], teacher)).probability
        cross_entropy = -(target * self.head(output["pred"]).log_probability).sum(1, keepdim=True)
        distillation_loss = compute_weighted_mean(cross_entropy, output["label"] != IGNORE_INDEX)
        output["loss"] = torch.lerp(output["loss"], distillation_loss, self.weight)
