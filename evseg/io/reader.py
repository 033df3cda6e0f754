"""Selects the reader for a file by its suffix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from evseg.io.dicom_scan import read_dicom
from evseg.io.geometry import check_aligned
from evseg.io.images import read_image
from evseg.io.paths import SCAN_SUFFIXES, SLIDE_SUFFIXES, VOLUME_SUFFIXES, get_header_path, get_suffix
from evseg.io.scan import Scan, validate_scan, wrap_read_errors
from evseg.io.slides import read_whole_slide
from evseg.io.volumes import read_volume


def read_file(path: Path, *, is_mask: bool = False) -> Scan:
    """Read and validate one 2D image or volume. If ``is_mask``, a palette is kept and transparency becomes 0."""
    path = get_header_path(path)
    with wrap_read_errors(path):
        scan = read_volume(path) if get_suffix(path) in VOLUME_SUFFIXES else read_image(path, is_mask=is_mask)
    return validate_scan(scan, path)


def read_scan(paths: Sequence[Path], volume_index: int | None = None) -> Scan:
    """Read a case's image from one file, one file per channel, or DICOM files or their directory.

    ``volume_index`` selects one echo or time point of DICOM files.
    """
    if get_suffix(paths[0]) in SLIDE_SUFFIXES:
        return read_whole_slide(paths[0])
    if get_suffix(get_header_path(paths[0])) not in SCAN_SUFFIXES:
        return validate_scan(read_dicom(paths, volume_index), paths[0])
    scans = [read_file(path) for path in paths]
    if len(scans) == 1:
        return scans[0]
    for path, scan in zip(paths[1:], scans[1:], strict=True):
        check_aligned(scan, path, scans[0], paths[0])
    return replace(scans[0], pixels=np.concatenate([scan.pixels for scan in scans]), has_undeclared_axis=False)
