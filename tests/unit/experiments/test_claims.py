import pytest

from evseg.experiments.claims import format_claims
from evseg.experiments.tables import ResultRow, RunResult


def create_row(name, values):
    return ResultRow("mnist", name, [RunResult({}, {"accuracy": value}, None) for value in values], [])


@pytest.mark.parametrize(
    ("values", "comparison", "expected"),
    [
        ([0.52, 0.54], {"above": ["baseline"]}, "holds"),  # two standard errors of the difference are 0.028
        ([0.51, 0.53], {"above": ["baseline"]}, "is undecided"),
        ([0.52, 0.54], {"below": ["baseline"]}, "fails"),
        ([0.52, 0.54], {"above": ["baseline", 0.6]}, "fails"),
        ([0.52], {"below": [0.6]}, "holds for one seed"),
        ([0.48], {"above": ["baseline"]}, "fails for one seed"),
        ([None], {"above": ["baseline"]}, "is not measured"),
    ],
)
def test_verdict_requires_two_standard_errors(values, comparison, expected):
    rows = [create_row("method", values), create_row("baseline", [0.49, 0.51])]
    claim = {"text": "Claim", "column": "accuracy", "row": "method", **comparison}
    assert format_claims([claim], rows) == [f"Claim: {expected} on mnist."]
