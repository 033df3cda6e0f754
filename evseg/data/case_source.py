"""``<case>_source.json``: an exported case's input and unmodified masks, for training on its review."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from evseg.io.paths import list_data_files
from evseg.utils.errors import UserError
from evseg.utils.files import read_json
from evseg.utils.output_record import compute_checksum

SOURCE_SUFFIX = "_source.json"
SLIDE_OBJECTS_PATH = Path("layers/objects.json")
"""A copy of a slide's GeoJSON file, which a correction may replace. No other map of a slide has its objects."""


class CaseSource(BaseModel):
    """
    Attributes:
        result_id: the key of the case's decision.
        directories: the images' directory: relative to the case's directory, and absolute. The first that holds the
            unmodified images is used, so that either the outputs or their common parent can be moved.
        images: the checksum of each file, by its path in that directory.
        volume_index: as in :class:`Case`.
        is_slide: likewise.
        spacing: the pixel size in millimetres with which a 2D image was analysed.
        class_names: of the model, background first.
        class_values: their values in ``_seg``.
        masks: the checksum of each exported file that can be read as a mask, by name.
    """

    model_config = ConfigDict(frozen=True)

    result_id: str
    directories: list[str]
    images: dict[str, str]
    volume_index: int | None
    is_slide: bool
    spacing: tuple[float, ...] | None
    class_names: list[str]
    class_values: list[int]
    masks: dict[str, str]

    def __hash__(self) -> int:
        return hash(self.result_id)

    def find_layer(self, case_directory: Path, layer_name: str) -> Path | None:
        """Return the exported raster ``seg`` or ``instances``, or None if it is missing or modified."""
        for name, checksum in self.masks.items():
            path = case_directory / name
            if re.search(rf"_{layer_name}\.(png|tif|nii\.gz)$", name) and path.is_file():
                return path if compute_checksum(path) == checksum else None
        return None

    def find_images(self, case_directory: Path) -> tuple[Path, ...]:
        """Return the input files, or raise a :class:`UserError` if they have been moved or changed."""
        for directory in self.directories:
            paths = tuple(Path(os.path.normpath(case_directory.resolve() / directory / name)) for name in self.images)
            is_present = all(map(os.path.isfile, paths))
            if is_present and compute_image_checksums(paths, self.is_slide) == list(self.images.values()):
                return paths
        raise UserError(
            f"{paths[0]}: is missing or has changed since {case_directory} was predicted. Restore it, or correct "
            f"'directories' in {case_directory.name}{SOURCE_SUFFIX}."
        )


def compute_image_checksums(paths: Sequence[Path], is_slide: bool) -> list[str]:
    """A slide has gigabytes, so only its size is used."""
    if is_slide:
        return [str(path.stat().st_size) for path in paths]
    return [" ".join(map(compute_checksum, (path, *list_data_files(path)))) for path in paths]


def read_case_source(path: Path) -> CaseSource:
    try:
        return CaseSource.model_validate(read_json(path))
    except ValidationError as error:
        raise UserError(f"{path}: has an invalid entry {error.errors()[0]['loc']}. Run evseg predict again.") from error
