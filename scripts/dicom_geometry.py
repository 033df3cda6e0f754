"""Compares each CT series of github.com/neurolabusc/dcm_qa_ct with its headers and with dcm2niix's output in Ref/.

Usage: python scripts/dicom_geometry.py dcm_qa_ct
"""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import apply_affine

from evseg.io.dicom import list_dicom_files, read_dataset
from evseg.io.dicom_series import find_dicom_inputs
from evseg.io.geometry import LPS_TO_RAS, reorient_like
from evseg.io.reader import read_scan
from evseg.io.scan import Scan


def load_reference(reference_directory: Path, dicom_path: Path) -> Scan:
    """Return dcm2niix's image on the acquired slices, not its ``_Tilt`` or ``_Eq`` resampling."""
    header = read_dataset(dicom_path)
    protocol = re.sub(r"\W+", "_", header.get("ProtocolName", ""))
    return read_scan([reference_directory / f"{protocol}_{header.SeriesNumber}.nii"])


def compute_corner_error(scan: Scan, expected_corners: Any, slice_coordinates: Any) -> float:
    """Return the largest distance in millimetres between a slice's corner and its ``expected_corners``."""
    corners = get_corners(scan, slice_coordinates)
    return float(np.linalg.norm(corners - expected_corners, axis=-1).max())


def get_corner_indices(scan: Scan) -> Any:
    return np.array([(0, 0), (0, 1), (1, 0), (1, 1)]) * np.subtract(scan.shape[1:], 1)


def get_corners(scan: Scan, slice_coordinates: Any) -> Any:
    indices = [[(coordinate, *corner) for corner in get_corner_indices(scan)] for coordinate in slice_coordinates]
    return apply_affine(scan.affine, indices)


def main(root: Path) -> None:
    print("series, slices, evseg to header (mm), dcm2niix to header (mm), evseg to dcm2niix (mm), HU difference")
    for item in find_dicom_inputs(list(list_dicom_files(root / "In"))):
        if item.skip_reason:
            continue
        scan = read_scan(item.paths, item.volume_index)
        frames = scan.header.frames
        offsets = get_corner_indices(scan) * frames[0].spacing
        header_corners = apply_affine(LPS_TO_RAS, [frame.position + offsets @ frame.orientation for frame in frames])
        reference = reorient_like(load_reference(root / "Ref", item.paths[0]), scan)
        frame_indices = range(len(frames))
        errors = [
            compute_corner_error(scan, header_corners, scan.header.slice_coordinates),
            compute_corner_error(reference, header_corners, frame_indices),
        ]
        if not scan.note:
            errors.append(compute_corner_error(scan, get_corners(reference, frame_indices), frame_indices))
            errors.append(min(np.abs(channel - scan.pixels[0]).max() for channel in reference.pixels))
        name = item.name_path.relative_to(root / "In").with_suffix("")
        print(name, len(frames), *(f"{error:.4f}" for error in errors), scan.note or "", sep=", ")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
