"""The per-epoch record of a training run."""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import IterationEvents
from monai.handlers import ValidationHandler

from evseg.control import Controller
from evseg.handlers.controller import get_controller_metrics
from evseg.losses import EvidentialLoss
from evseg.utils import distributed
from evseg.utils.files import write_csv
from evseg.utils.logging import format_metrics, logger

HISTORY_PATH = Path("history.csv")
SUMMARY_KEYS = ("loss", "kl_weight", "val_iou", "val_accuracy", "val_ece", "val_mue")
_MAX_LOG_LINES = 8


class History:
    """Appends a row to ``history.csv`` after each epoch, and copies it to ``engine.state.metrics``.

    Args:
        output_dir: directory of ``history.csv``.
        loss: provides the KL weight and prior at the end of the epoch.
        controller: provides its last reward and that reward's terms.
        classes: the number of prior columns.
        validator: an evaluator that a ``ValidationHandler`` runs after each epoch. Its metrics become ``val_`` columns.
    """

    def __init__(
        self,
        *,
        output_dir: Path | str,
        loss: EvidentialLoss,
        controller: Controller,
        classes: int,
        validator: Any = None,
    ) -> None:
        self.path = Path(output_dir) / HISTORY_PATH
        self.loss = loss
        self.controller = controller
        self.classes = classes
        self.validator = validator
        self.rows: list[dict[str, Any]] = []

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        engine.add_event_handler(IterationEvents.LOSS_COMPLETED, self._accumulate_loss)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._stop_timer)
        if self.validator is not None:
            ValidationHandler(interval=1, validator=self.validator).attach(engine)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._append_row)

    def _start_epoch(self, engine: Any) -> None:
        self._loss_sum = torch.zeros((), device=engine.state.device)  # read once per epoch, to avoid a sync per step
        self._start_time = time.perf_counter()

    def _accumulate_loss(self, engine: Any) -> None:
        self._loss_sum += engine.state.output["loss"].detach().as_subclass(torch.Tensor)

    def _stop_timer(self) -> None:
        self._loss_sums = distributed.all_gather_object(float(self._loss_sum))
        self._seconds = time.perf_counter() - self._start_time

    def _append_row(self, engine: Any) -> None:
        state = engine.state
        mean_loss = sum(self._loss_sums) / len(self._loss_sums) / state.epoch_length
        metrics = {"loss": mean_loss, **get_controller_metrics(self.loss, self.controller, self.classes)}
        metrics["seconds"] = self._seconds
        if self.validator is not None:
            validation_metrics = self.validator.state.metrics.items()
            metrics |= {f"val_{name}": value for name, value in validation_metrics if isinstance(value, int | float)}
        state.metrics.update(metrics)
        defined = {name: None if math.isnan(value) else value for name, value in metrics.items()}
        self.rows.append({"epoch": state.epoch, **defined})
        if distributed.get_rank() == 0:
            write_csv(self.path, self.rows)
        if state.epoch == state.max_epochs or state.epoch % math.ceil(state.max_epochs / _MAX_LOG_LINES) == 0:
            logger.info("Epoch %d/%d  %s", state.epoch, state.max_epochs, format_metrics(metrics, SUMMARY_KEYS))

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows = state["rows"]
