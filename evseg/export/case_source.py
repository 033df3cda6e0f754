"""Writes ``<case>_source.json``, after the case's other files."""

from __future__ import annotations

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

from evseg.data.case_source import SLIDE_OBJECTS_PATH, SOURCE_SUFFIX, CaseSource, compute_image_checksums
from evseg.data.cases import Case
from evseg.export.result import CaseResult
from evseg.utils.files import open_atomic, write_bytes
from evseg.utils.output_record import compute_checksum

_MASK_SUFFIXES = (
    *(".geojson", "_seg.dcm", "_review.dcm", "_rtstruct.dcm"),
    *(f"_{layer}{suffix}" for layer in ("seg", "instances") for suffix in (".png", ".tif", ".nii.gz")),
)


def write_case_source(case: Case, result: CaseResult, result_id: str, case_directory: Path) -> None:
    image_paths = [path.parent.resolve() / path.name for path in case.images]
    image_directory = Path(os.path.commonpath([path.parent for path in image_paths]))
    directories = [image_directory.as_posix()]
    with suppress(ValueError):  # on Windows, another drive has no relative path
        directories.insert(0, Path(os.path.relpath(image_directory, case_directory.resolve())).as_posix())
    if case.is_slide:
        with (
            (case_directory / f"{case.name}.geojson").open("rb") as original,
            open_atomic(case_directory / SLIDE_OBJECTS_PATH, durable=False) as copy,
        ):
            shutil.copyfileobj(original, copy)
    image_names = [path.relative_to(image_directory).as_posix() for path in image_paths]
    mask_paths = [case_directory / f"{case.name}{suffix}" for suffix in _MASK_SUFFIXES]
    source = CaseSource(
        result_id=result_id,
        directories=directories,
        images=dict(zip(image_names, compute_image_checksums(image_paths, case.is_slide), strict=True)),
        volume_index=case.volume_index,
        is_slide=case.is_slide,
        spacing=result.spacing if result.scan.affine is None else None,
        class_names=result.plan.class_names,
        class_values=result.plan.class_values,
        masks={path.name: compute_checksum(path) for path in mask_paths if path.is_file()},
    )
    write_bytes(case_directory / f"{case.name}{SOURCE_SUFFIX}", json.dumps(source.model_dump(), indent=2).encode())
