"""Errors that a user can fix, as opposed to bugs in evseg."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

_EXTRA_PACKAGES = {
    "dicom": "pydicom highdicom pylibjpeg pylibjpeg-openjpeg",
    "slides": "openslide-python openslide-bin",
    "onnx": "onnx onnxscript",
    "tracking": "tensorboard mlflow",
}
MAX_LINES_PER_KIND = 10
_VARIABLE_TEXT_PATTERN = re.compile(r"^.*?: |'[^']*'|\([^)]*\)|\{[^}]*\}")
"""The file that a problem starts with, and the values that it quotes."""
_KIND_WORD_COUNT = 3


def summarize_problems(problems: Sequence[str]) -> list[str]:
    """Return at most ``MAX_LINES_PER_KIND`` lines for each kind of problem; the last one counts the omitted ones.

    Problems are of one kind if their first words are equal, apart from paths, numbers and quoted values.
    """
    problems_by_kind = defaultdict(list)
    for problem in problems:
        words = [word for word in _VARIABLE_TEXT_PATTERN.sub("", problem).split() if word.rstrip(".,:;").isalpha()]
        problems_by_kind[tuple(words[:_KIND_WORD_COUNT])].append(problem)
    lines = []
    for similar in problems_by_kind.values():
        if len(similar) > MAX_LINES_PER_KIND:
            omitted_count = len(similar) - MAX_LINES_PER_KIND + 1
            similar[MAX_LINES_PER_KIND - 1 :] = [f"... and {omitted_count} more of this kind."]
        lines += similar
    return lines


class UserError(ValueError):
    """One or more invalid options or files. Each problem is one line that names the cause and the fix."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(summarize_problems(self.problems))


def check_choice(option: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise UserError(f"{option} must be one of {', '.join(map(str, choices))}; got {value!r}.")


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert an ``ImportError`` in the block to a :class:`UserError` with the extra's install command."""
    try:
        yield
    except ImportError as error:
        message = f"This feature requires evseg's {extra} extra. Install it with: pip install {_EXTRA_PACKAGES[extra]}"
        raise UserError(message) from error


def _list_causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    while causes[-1].__cause__ is not None:
        causes.append(causes[-1].__cause__)
    return causes


@contextmanager
def raise_user_errors() -> Iterator[None]:
    """Re-raise a :class:`UserError` that MONAI's ``Compose`` or config parser has wrapped in a ``RuntimeError``."""
    try:
        yield
    except RuntimeError as error:
        for cause in _list_causes(error):
            if isinstance(cause, UserError):
                raise cause from None
        raise


def _find_problems(error: BaseException) -> Sequence[str]:
    causes = _list_causes(error)
    for cause in causes:
        if isinstance(cause, UserError):
            return summarize_problems(cause.problems)
    if isinstance(causes[-1], OSError):
        return [f"{causes[-1]}."]
    if isinstance(error, KeyboardInterrupt):
        return ["Interrupted. Run the same command again to resume."]
    return []


def format_user_error(error: BaseException) -> str | None:
    """Return one line for each problem that the user can fix, or None if ``error`` is a bug."""
    return "\n".join(f"evseg: {problem}" for problem in _find_problems(error)) or None
