"""Supported file suffixes, the files of multi-file formats, and path components that keep ``.nii.gz`` whole."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff")
JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
_NETPBM_SUFFIXES = (".ppm", ".pgm", ".pbm", ".pnm")
IMAGE_SUFFIXES = (".png", *JPEG_SUFFIXES, ".bmp", ".webp", ".gif", ".jp2", ".j2k", *_NETPBM_SUFFIXES, *TIFF_SUFFIXES)
NRRD_SUFFIXES = (".nrrd", ".nhdr")
METAIMAGE_SUFFIXES = (".mha", ".mhd")
VOLUME_SUFFIXES = (".nii", ".nii.gz", ".hdr", ".mgh", ".mgz", *NRRD_SUFFIXES, *METAIMAGE_SUFFIXES)
SCAN_SUFFIXES = IMAGE_SUFFIXES + VOLUME_SUFFIXES
GEOJSON_SUFFIXES = (".geojson", ".json")
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
SLIDE_SUFFIXES = (".svs", ".ndpi", ".scn", ".mrxs", ".bif", ".vms", ".vmu", ".svslide")

_DATA_FILE_PATTERNS = {
    ".mhd": r"^ElementDataFile *= *(.+)",
    ".nhdr": r"^data ?file: *(.+)",
    ".vms": r"^(?:ImageFile[^=]*|MapFile|MacroImage|OptimisationFile)=(.+)",
    ".vmu": r"^(?:ImageFile[^=]*|MapFile|MacroImage)=(.+)",
}
"""For each format with a text header, the lines that name its other files."""


def get_suffix(path: Path) -> str:
    """Return the suffix of ``path`` in lower case. The last number of a DICOM UID is no suffix."""
    if path.suffix[1:].isdecimal():
        return ""
    return ".nii.gz" if path.name.lower().endswith(".nii.gz") else path.suffix.lower()


def get_stem(path: Path) -> str:
    """Return the file name of ``path`` without the suffix that :func:`get_suffix` returns."""
    return path.name[: len(path.name) - len(get_suffix(path))]


def list_data_files(path: Path) -> list[Path]:
    """Return the existing files that belong to the header file ``path``; none for a single-file format."""
    suffix = get_suffix(path)
    candidates: list[Path] = []
    if suffix == ".hdr":
        candidates = [path.with_suffix(".IMG" if path.suffix.isupper() else ".img")]
    elif suffix == ".mrxs":
        candidates = sorted(path.with_suffix("").glob("*"))
    elif suffix in _DATA_FILE_PATTERNS:
        with suppress(OSError):  # an unreadable header is reported when its case is read
            names = re.findall(_DATA_FILE_PATTERNS[suffix], path.read_text("utf-8", "replace"), re.MULTILINE)
            candidates = [path.parent / name.strip() for name in names]
    return [candidate for candidate in candidates if os.path.isfile(candidate)]


def get_header_path(path: Path) -> Path:
    """Return the ``.hdr`` file of an Analyze or NIfTI ``.img`` file, and any other ``path`` unchanged."""
    if get_suffix(path) != ".img":
        return path
    header_path = path.with_suffix(".HDR" if path.suffix.isupper() else ".hdr")
    return header_path if header_path.is_file() else path
