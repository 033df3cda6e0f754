"""Cleanup when an engine's run fails."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from ignite.engine import Engine


def call_on_exception(engine: Engine, cleanup: Callable[[], None]) -> None:
    """Call ``cleanup`` whenever ``engine.run`` raises.

    ``Events.EXCEPTION_RAISED`` cannot do this: MONAI's ``StatsHandler`` re-raises, which skips all later handlers.
    """
    run = engine.run

    @wraps(run)
    def run_with_cleanup(*arguments: Any, **options: Any) -> Any:
        try:
            return run(*arguments, **options)
        except BaseException:
            cleanup()
            raise

    engine.run = run_with_cleanup  # type: ignore[method-assign]
