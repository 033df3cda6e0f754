"""Log messages and progress bars. A host program configures both through the ``evseg`` logger."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any

from tqdm import tqdm

from evseg.utils import distributed

logger = logging.getLogger("evseg")
logger.addFilter(lambda _: distributed.get_rank() == 0)


class _ConsoleHandler(logging.Handler):
    """Writes to stdout without breaking an active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record).encode(errors="backslashreplace").decode())


def configure_console_logging() -> None:
    """Print INFO messages, unless the host program has set the ``evseg`` logger's level or handlers."""
    if not logger.handlers and logger.level == logging.NOTSET:
        logger.addHandler(_ConsoleHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False


def create_progress_bar(
    items: Iterable[Any] | None, title: str, total: int | None = None, initial: int = 0
) -> tqdm[Any]:
    """Return a bar on stderr. It appears after one second, on rank 0, and only on a terminal."""
    is_visible = distributed.get_rank() == 0 and logger.isEnabledFor(logging.INFO)
    disable = None if is_visible else True
    return tqdm(items, title, total, leave=False, disable=disable, delay=1, initial=initial, dynamic_ncols=True)


def format_metrics(metrics: Mapping[str, Any], keys: Iterable[str]) -> str:
    """Return the given metrics on one line, without those that are missing or undefined."""
    defined = {key: metrics[key] for key in keys if metrics.get(key) is not None and not math.isnan(metrics[key])}
    return "  ".join(f"{key} {value:{'d' if isinstance(value, int) else '.4g'}}" for key, value in defined.items())
