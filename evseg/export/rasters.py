"""Maps as raster files: PNG or TIFF for a 2D image, NIfTI for a volume."""

from __future__ import annotations

import gzip
from pathlib import Path
from typing import Any

import imagecodecs
import nibabel
import numpy as np
import tifffile
from numpy.typing import NDArray

from evseg.export.result import CaseResult
from evseg.io.dicom_scan import DicomSource
from evseg.io.scan import Scan
from evseg.utils.files import open_atomic, write_bytes

_NIFTI_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units"),
)


def encode_png(array: NDArray[Any]) -> bytes:
    """Run-length matching is faster than zlib's default strategy at level 1, and gives smaller files."""
    options: dict[str, Any] = {"filter": imagecodecs.PNG.FILTER.UP, "strategy": imagecodecs.PNG.STRATEGY.RLE}
    return bytes(imagecodecs.png_encode(np.ascontiguousarray(array), level=1, **options))


def _remove_shear(affine: NDArray[Any], slice_count: int) -> NDArray[Any]:
    """Return the affine that ITK gives a DICOM series with gantry tilt: its slices stacked squarely on the last one."""
    step = affine[:3, 0]
    normal = np.cross(affine[:3, 1], affine[:3, 2])
    square_step = normal * np.sign(normal @ step) * np.linalg.norm(step) / np.linalg.norm(normal)
    result = affine.copy()
    result[:3, 0] = square_step
    result[:3, 3] += (slice_count - 1) * (step - square_step)
    return result


def _create_nifti_image(layer: NDArray[Any], scan: Scan) -> nibabel.Nifti1Image:
    """Copy only the geometry from the source's header, whose text fields can identify the patient."""
    assert scan.affine is not None
    if not isinstance(scan.header, nibabel.Nifti1Header):
        image = nibabel.Nifti1Image(layer, scan.affine)
        # The qform cannot hold a shear. ITK reads it, and nibabel reads the exact sform.
        is_dicom = isinstance(scan.header, DicomSource)
        image.header.set_qform(_remove_shear(scan.affine, len(layer)) if is_dicom else scan.affine, "scanner")
        image.header.set_xyzt_units("mm")
        return image
    # Libraries differ on which form they prefer and on where a file without either lies, so the fields are copied.
    image = nibabel.Nifti1Image(layer.reshape(scan.header.get_data_shape()[:3]), None)
    for field in _NIFTI_GEOMETRY_FIELDS:
        image.header[field] = scan.header[field]
    image.header["pixdim"][:4] = scan.header["pixdim"][:4]
    return image


def _write_nifti(path: Path, layer: NDArray[Any], scan: Scan) -> None:
    with (
        open_atomic(path, durable=False) as file,
        gzip.GzipFile(filename="", mode="wb", compresslevel=1, fileobj=file, mtime=0) as gzip_file,
    ):
        _create_nifti_image(layer, scan).to_stream(gzip_file)


def _cast_for_storage(layer_name: str, layer: NDArray[Any]) -> NDArray[Any]:
    if layer.dtype == bool:
        return layer.astype(np.uint8)
    if layer_name == "instances":
        return layer.astype(np.promote_types(np.uint16, np.min_scalar_type(int(layer.max()))))
    return layer


def write_maps(result: CaseResult, case_directory: Path) -> None:
    """Write ``_seg``, ``_confidence``, ``_uncertainty``, ``_review`` and, if present, the other layers."""
    for layer_name, layer in result.maps.get_layers().items():
        stem = f"{result.name}_{layer_name}"
        pixels = _cast_for_storage(layer_name, layer)
        if result.scan.affine is not None:
            _write_nifti(case_directory / f"{stem}.nii.gz", pixels, result.scan)
        elif pixels.dtype in (np.uint8, np.uint16):
            write_bytes(case_directory / f"{stem}.png", encode_png(pixels))
        else:
            with open_atomic(case_directory / f"{stem}.tif", durable=False) as file:
                tifffile.imwrite(file, pixels, photometric="minisblack")
