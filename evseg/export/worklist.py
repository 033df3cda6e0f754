"""The worklist, which orders cases by review priority: ``cases.csv`` and ``report.html``."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from evseg import __version__
from evseg.calibration.conformal import ReviewThreshold
from evseg.export.layers import (
    NOVEL_COLOR,
    REPORT_LAYERS,
    REVIEW_COLOR,
    get_label_colors,
    get_outline_colors,
    get_uncertainty_colormap,
)
from evseg.export.objects import count_objects
from evseg.export.result import CaseResult
from evseg.metrics.failure import get_case_status, get_review_sort_key
from evseg.plan import Plan
from evseg.transforms.postprocessing import Maps
from evseg.utils.errors import UserError
from evseg.utils.files import write_csv, write_text

WorklistRow = dict[str, Any]

_LIMIT_SUFFIXES = ("low", "high")
_COLORBAR_STEP = 15
_RESULT_ID_DIGITS = 16


def get_size_columns(plan: Plan) -> list[str]:
    """Return ``size_<class>`` for each foreground class. A name that would repeat a column also gets its value."""
    limit_names = [f"{name}_{limit}" for name in plan.class_names[1:] for limit in _LIMIT_SUFFIXES]
    name_counts = Counter(["unit", "interval", *limit_names, *plan.class_names[1:]])
    foreground_classes = zip(plan.class_names[1:], plan.class_values[1:], strict=True)
    return [f"size_{name}" if name_counts[name] == 1 else f"size_{name}_{value}" for name, value in foreground_classes]


def count_pixels(maps: Maps, plan: Plan) -> dict[str, int]:
    """Return the pixel counts ``size_<class>`` for each foreground class, ``review``, ``novel`` and ``total``.

    Each of the plan's regions adds ``region_size_<name>``.
    """
    foreground_classes = zip(get_size_columns(plan), plan.class_values[1:], strict=True)
    class_counts = {column: int(np.count_nonzero(maps.seg == value)) for column, value in foreground_classes}
    region_counts = {"review": int(np.count_nonzero(maps.review)), "novel": int(np.count_nonzero(maps.novel))}
    for region in plan.regions:
        class_counts[f"region_size_{region.name}"] = int(np.count_nonzero(maps.regions.get(region.name, 0)))
    return {**class_counts, **region_counts, "total": maps.seg.size}


def _format_no_guarantee_reason(
    status: str, novel_fraction: float, review: ReviewThreshold, is_slide: bool
) -> str | None:
    if status == "unfamiliar":
        return "The image's colour, contrast or detail is unlike that of the calibration cases."
    if status == "novel":
        return f"{novel_fraction:.0%} of the image is unlike anything in the training data."
    if is_slide:
        return "The threshold was set on images, not on whole slides."
    return None if review.cases else "The region is an estimate: too few cases calibrated these settings."


def _compute_result_id(result: CaseResult, pixel_counts: Mapping[str, int]) -> str:
    """Return the key of the case's review decision. The prefix keeps a spreadsheet from reading it as a number."""
    maps = result.maps
    scores = f"{maps.predicted_dice:.4f} {maps.strangeness:.4f}"
    digest = hashlib.sha256(ascii((result.name, maps.seg.shape, sorted(pixel_counts.items()), scores)).encode())
    for layer in (maps.seg, np.packbits(maps.review), *([] if result.label is None else [result.label])):
        digest.update(layer.tobytes())
    return f"r{digest.hexdigest()[:_RESULT_ID_DIGITS]}"


def create_report_columns(result: CaseResult, pixel_counts: Mapping[str, int] | None = None) -> WorklistRow:
    """Return the columns with which the report opens a case and stores its decision."""
    return {
        "result_id": _compute_result_id(result, pixel_counts or count_pixels(result.maps, result.plan)),
        "note": result.scan.note,
        "_directory_url": quote(result.name, safe="", errors="surrogateescape"),
    }


def _create_interval_columns(
    result: CaseResult, sizes: Mapping[str, int], pixel_count: int, status: str
) -> WorklistRow:
    """Return each size's limits and ``size_interval``, ``guarantee`` or ``estimate``; all None without margins."""
    columns = [f"{column}_{suffix}" for column in sizes for suffix in _LIMIT_SUFFIXES]
    margins = result.maps.size_margins
    if margins is None:
        return dict.fromkeys([*columns, "size_interval"])
    limits = np.ravel(margins.compute_limits(list(sizes.values()), pixel_count))
    kind = "guarantee" if margins.has_guarantee and status == "familiar" else "estimate"
    return dict(zip(columns, (limits * math.prod(result.spacing or ())).tolist(), strict=True), size_interval=kind)


def create_case_row(
    result: CaseResult, review: ReviewThreshold, slide_pixel_counts: Mapping[str, int] | None = None
) -> WorklistRow:
    """For a slide, ``result`` is its overview, and ``slide_pixel_counts`` is its full-resolution pixel counts."""
    maps = result.maps
    counts = dict(slide_pixel_counts or count_pixels(maps, result.plan))
    report_columns = create_report_columns(result, counts)
    pixel_count = max(counts.pop("total"), 1)
    review_fraction = counts.pop("review") / pixel_count
    novel_fraction = counts.pop("novel") / pixel_count
    status = get_case_status(maps.strangeness, novel_fraction)
    pixel_size = math.prod(result.spacing or ())
    reason = _format_no_guarantee_reason(status, novel_fraction, review, slide_pixel_counts is not None)
    return {
        "case": result.name,
        "status": status,
        "predicted_dice": maps.predicted_dice,
        "review_share": review_fraction,
        "guarantee": "no" if reason else "yes",
        **{column: count * pixel_size for column, count in counts.items()},
        "size_unit": f"mm{len(result.spacing)}" if result.spacing else "pixels",
        "strangeness": maps.strangeness,
        "problem": None,
        "novel_share": None if maps.novelty is None else novel_fraction,
        "no_guarantee_reason": reason,
        **_create_interval_columns(
            result, {column: counts[column] for column in get_size_columns(result.plan)}, pixel_count, status
        ),
        **report_columns,
        **({} if result.objects is None else count_objects(result.objects, result.plan)),
    }


def create_failure_row(case_name: str, error: UserError) -> WorklistRow:
    return {"case": case_name, "status": "failed", "problem": " ".join(error.problems)}


def create_skipped_row(name: str, reason: str | None) -> WorklistRow:
    return {"case": name, "status": "skipped", "problem": reason}


def sort_rows(rows: Iterable[WorklistRow]) -> list[WorklistRow]:
    return sorted(rows, key=get_review_sort_key)


def render_report(template: str, rows: Sequence[WorklistRow], plan: Plan, model_name: str, **variables: Any) -> str:
    """``template`` is a file in ``report/``, and ``variables`` are those that only it uses."""
    from jinja2 import Environment, PackageLoader

    environment = Environment(loader=PackageLoader("evseg.export", "report"), autoescape=True)
    return environment.get_template(template).render(
        cases=[row for row in rows if not row.get("problem")],
        failures=[row for row in rows if row.get("problem")],
        classes=list(zip(plan.class_names[1:], get_outline_colors(plan), strict=True)),
        size_columns=get_size_columns(plan),
        colorbar=get_uncertainty_colormap()[::_COLORBAR_STEP].tolist(),
        layer_names=REPORT_LAYERS,
        review_color=REVIEW_COLOR,
        novel_color=NOVEL_COLOR,
        label_colors=get_label_colors(plan),
        model_name=model_name,
        version=__version__,
        **variables,
    )


def write_worklist(
    output_directory: Path, rows: Sequence[WorklistRow], *, plan: Plan, review: ReviewThreshold, model_name: str
) -> None:
    """Write ``cases.csv`` and ``report.html``, with the rows in the given order."""
    write_csv(output_directory / "cases.csv", rows)
    report = render_report("report.html", rows, plan, model_name, guarantee=review.format_guarantee())
    write_text(output_directory / "report.html", report)
