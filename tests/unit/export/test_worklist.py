import csv
from dataclasses import replace

import numpy as np
import pytest

from evseg.calibration.conformal import ReviewThreshold
from evseg.export.worklist import create_case_row, create_failure_row, get_size_columns, sort_rows, write_worklist
from evseg.size_interval import SizeMargins
from evseg.utils.errors import UserError

REVIEW = ReviewThreshold("uncertainty", 0.5, 0.8, 12, 0.1)
SEG = np.eye(4, dtype=np.uint8)


def test_row_has_physical_size_and_review_fraction(create_result):
    row = create_case_row(create_result(SEG, spacing=(0.5, 0.25), review=SEG == 0), REVIEW)
    assert (row["size_gland"], row["size_unit"], row["review_share"]) == (0.5, "mm2", 0.75)
    row = create_case_row(create_result(SEG), REVIEW)
    assert (row["size_gland"], row["size_unit"]) == (4, "pixels")


@pytest.mark.parametrize(
    ("strangeness", "case_count", "slide_pixel_counts", "expected"),
    [
        (0.5, 12, None, "yes"),
        (1.5, 12, None, "no"),
        (0.5, 0, None, "no"),
        (0.5, 12, {"size_gland": 1, "review": 1, "novel": 0, "total": 2}, "no"),
    ],
)
def test_guarantee_column(strangeness, case_count, slide_pixel_counts, expected, create_result):
    result = create_result(SEG, strangeness=strangeness)
    assert create_case_row(result, replace(REVIEW, cases=case_count), slide_pixel_counts)["guarantee"] == expected


@pytest.mark.parametrize(
    ("margins", "strangeness", "expected"),
    [
        (SizeMargins((2.0,), has_guarantee=True), 0.5, (0.25, 0.75, "guarantee")),
        (SizeMargins((2.0,), has_guarantee=True), 1.5, (0.25, 0.75, "estimate")),
        (SizeMargins((100.0,), has_guarantee=False), 0.5, (0, 2, "estimate")),
        (None, 0.5, (None, None, None)),
    ],
)
def test_size_interval_is_in_physical_units_and_within_the_image(margins, strangeness, expected, create_result):
    result = create_result(SEG, spacing=(0.5, 0.25), size_margins=margins, strangeness=strangeness)
    row = create_case_row(result, REVIEW)
    assert (row["size_gland_low"], row["size_gland_high"], row["size_interval"]) == expected


def test_class_names_do_not_collide_with_interval_columns(plan):
    classes = {"class_names": ["background", "grade", "grade_low", "interval"], "class_values": [0, 1, 2, 3]}
    assert get_size_columns(plan.model_copy(update=classes)) == ["size_grade", "size_grade_low_2", "size_interval_3"]


def test_files_are_sorted_by_priority_and_escaped(create_result, plan, tmp_path):
    rows = [
        create_failure_row("corrupt", UserError("cannot be read")),
        create_case_row(create_result(SEG, name="<b> #1%", predicted_dice=0.9), REVIEW),
        create_case_row(create_result(SEG, name="low", predicted_dice=0.2), REVIEW),
        create_case_row(create_result(SEG, name="outlier", predicted_dice=1.0, strangeness=2.0), REVIEW),
    ]
    write_worklist(tmp_path, sort_rows(rows), plan=plan, review=REVIEW, model_name="my model")

    lines = (tmp_path / "cases.csv").read_text().splitlines()
    assert lines[0] == (
        "case,status,predicted_dice,review_share,guarantee,size_gland,size_unit,strangeness,problem,"
        "novel_share,no_guarantee_reason,size_gland_low,size_gland_high,size_interval,result_id,note"
    )
    assert [row["case"] for row in csv.DictReader(lines)] == ["outlier", "low", "<b> #1%", "corrupt"]
    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    for expected in ("&lt;b&gt; #1%", "%3Cb%3E%20%231%25", "cannot be read", "my model", "80%", "(255, 176, 0)"):
        assert expected in report
