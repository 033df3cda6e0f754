"""The rows of a classifier's ``cases.csv``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np


def _get_columns(class_names: Sequence[str]) -> list[str]:
    return ["class", "confidence", "uncertainty", *(f"probability_{name}" for name in class_names)]


def create_prediction_row(
    case_name: str, class_names: Sequence[str], probabilities: Sequence[float], uncertainty: float
) -> dict[str, Any]:
    class_index = int(np.argmax(probabilities))
    values = [class_names[class_index], probabilities[class_index], uncertainty, *probabilities]
    return {"case": case_name, **dict(zip(_get_columns(class_names), values, strict=True)), "problem": None}


def create_error_row(case_name: str, class_names: Sequence[str], problem: str) -> dict[str, Any]:
    """Return a row with the columns of :func:`create_prediction_row`, empty except for ``case`` and ``problem``."""
    return {"case": case_name, **dict.fromkeys(_get_columns(class_names)), "problem": problem}
