"""One-line messages for pydantic's validation errors."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from pydantic import ValidationError


def format_unknown_option(name: str, valid_names: Iterable[str], prefix: str = "") -> str:
    matches = difflib.get_close_matches(name, list(valid_names), 1)
    advice = f"Did you mean {prefix}{matches[0]}?" if matches else "Remove it."
    return f"{prefix}{name} is not a valid option. {advice}"


def format_validation_errors(error: ValidationError, valid_names: Iterable[str], prefix: str = "") -> list[str]:
    """Return one message for each invalid field. ``prefix`` is the id of the validated mapping in its config."""
    messages = []
    for details in error.errors():
        name = "::".join(map(str, details["loc"]))
        if details["type"] == "extra_forbidden":
            messages.append(format_unknown_option(name, valid_names, prefix))
        elif details["type"] == "missing":
            messages.append(f"{prefix}{name} is required.")
        else:
            messages.append(f"{prefix}{name}={details['input']!r} is invalid: {details['msg']}.")
    return messages
