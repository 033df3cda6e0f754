"""Tests an experiment's claims against its results."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evseg.experiments.tables import ResultRow

_STANDARD_ERROR_COUNT = 2


def _get_estimate(rows: Mapping[str, ResultRow], reference: str | float, column: str) -> tuple[float, float]:
    """Return the mean and standard error of a row, or of a constant. Each is NaN if undefined."""
    if not isinstance(reference, str):
        return reference, 0.0
    row = rows[reference]
    mean, std, count = row.compute_statistics(column)
    return math.nan if mean is None else mean, math.nan if std is None else std / math.sqrt(count)


def _test_claim(claim: Mapping[str, Any], rows: Mapping[str, ResultRow]) -> str:
    mean, error = _get_estimate(rows, claim["row"], claim["column"])
    margins = []
    for key, sign in (("above", 1), ("below", -1)):
        for reference in claim.get(key, ()):
            other_mean, other_error = _get_estimate(rows, reference, claim["column"])
            margins.append((sign * (mean - other_mean), _STANDARD_ERROR_COUNT * math.hypot(error, other_error)))
    if any(math.isnan(difference) for difference, _ in margins):
        return "is not measured"
    if any(math.isnan(tolerance) for _, tolerance in margins):
        return "holds for one seed" if all(difference > 0 for difference, _ in margins) else "fails for one seed"
    if any(difference < -tolerance for difference, tolerance in margins):
        return "fails"
    return "holds" if all(difference > tolerance for difference, tolerance in margins) else "is undecided"


def format_claims(claims: Sequence[Mapping[str, Any]], rows: Sequence[ResultRow]) -> list[str]:
    """Return a sentence for each claim, with its verdict on each dataset.

    A claim holds if the ``column`` of its ``row`` is more than two standard errors ``above`` or ``below`` each listed
    row or number, and fails if it is that far on the other side of any.
    """
    rows_by_dataset: dict[str, dict[str, ResultRow]] = {}
    for row in rows:
        rows_by_dataset.setdefault(row.dataset, {})[row.name] = row
    sentences = []
    for claim in claims:
        verdicts = [f"{_test_claim(claim, named_rows)} on {name}" for name, named_rows in rows_by_dataset.items()]
        sentences.append(f"{claim['text']}: {'; '.join(verdicts)}.")
    return sentences
