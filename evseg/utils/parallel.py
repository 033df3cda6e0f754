"""Threaded maps that collect user errors instead of stopping at the first one."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from evseg.utils.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_with_errors(
    function: Callable[[Item], Result], items: Sequence[Item], prefetch_count: int = 2
) -> Iterator[tuple[Item, Result | UserError]]:
    """Yield each item, in order, with its result or its :class:`UserError`. ``prefetch_count`` threads run ahead."""

    def call_catching_user_error(item: Item) -> Result | UserError:
        try:
            return function(item)
        except UserError as error:
            return error

    with ThreadPoolExecutor(prefetch_count) as pool:
        pending = deque(pool.submit(call_catching_user_error, item) for item in items[:prefetch_count])
        for index, item in enumerate(items):
            result = pending.popleft().result()
            if index + prefetch_count < len(items):
                pending.append(pool.submit(call_catching_user_error, items[index + prefetch_count]))
            yield item, result


def map_or_raise(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Yield each item's result. After the last item, raise the problems of all items as one :class:`UserError`."""
    problems: list[str] = []
    for _, result in map_with_errors(function, items):
        if isinstance(result, UserError):
            problems += result.problems
        else:
            yield result
    if problems:
        raise UserError(*problems)
