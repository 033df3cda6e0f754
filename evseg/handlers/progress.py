"""A progress bar for an engine."""

from __future__ import annotations

from typing import Any

from ignite.engine import Engine, Events

from evseg.handlers.history import SUMMARY_KEYS
from evseg.utils.logging import create_progress_bar, format_metrics


class ProgressBar:
    """Shows the steps of the whole run, and the previous epoch's main metrics, on a terminal.

    Args:
        title: text in front of the bar.
    """

    accepts_streams = True

    def __init__(self, *, title: str = "Training") -> None:
        self.title = title

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._open_bar)
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: self._bar.update())
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: self._bar.close())

    def _open_bar(self, engine: Any) -> None:
        state = engine.state
        total = state.epoch_length and state.epoch_length * state.max_epochs
        self._bar = create_progress_bar(None, self.title, total, state.iteration)
        self._bar.set_postfix_str(format_metrics(state.metrics, SUMMARY_KEYS), refresh=False)
