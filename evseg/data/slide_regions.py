"""A slide is too large to be one labeled case, so each ``Region*`` object of its GeoJSON file is a case."""

from __future__ import annotations

import math
from dataclasses import replace

from evseg.data.cases import Case
from evseg.io.geojson import REGION_CLASS, list_region_boxes
from evseg.io.paths import GEOJSON_SUFFIXES, get_suffix
from evseg.io.scan import MAX_PIXELS
from evseg.io.slides import Slide, is_slide
from evseg.utils.errors import UserError


def split_slide_case(case: Case) -> list[Case]:
    """Return the regions of a slide with a GeoJSON label, and any other case as it is."""
    if case.problem or case.box or not case.label or get_suffix(case.label) not in GEOJSON_SUFFIXES:
        return [case]
    if not (case.is_slide or is_slide(case.images[0])):
        return [case]
    try:
        width, height = size = Slide(case.images[0]).size
        boxes = list_region_boxes(case.label, size) or [(0, 0, width, height)]
    except UserError as error:
        return [replace(case, problem=str(error))]
    if max(math.prod((right - left, bottom - top)) for left, top, right, bottom in boxes) > MAX_PIXELS:
        problem = (
            f"{case.label}: labels more than {MAX_PIXELS // 10**6} million pixels of a slide at once. In QuPath, draw "
            f"smaller rectangles of the class {REGION_CLASS} around the parts that are completely labelled."
        )
        return [replace(case, problem=problem)]
    return [replace(case, name=f"{case.name}_x{box[0]}_y{box[1]}", box=box, is_slide=False) for box in boxes]


def get_slide_patient(case: Case) -> str:
    """The regions of a slide are of one patient, even if that patient is unknown."""
    return case.patient or f"{case.images[0].name} {case.images[0].stat().st_size}"
