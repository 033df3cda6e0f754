"""Readers for NIfTI, Analyze, MGH, NRRD and MetaImage volumes."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import nrrd
import numpy as np
from nibabel.affines import from_matvec, voxel_sizes
from numpy.typing import NDArray

from evseg.io.paths import METAIMAGE_SUFFIXES, NRRD_SUFFIXES, get_suffix
from evseg.io.scan import MAX_PIXELS, MAX_VOXELS, Scan, check_size, parse_length_unit
from evseg.plan import Plan
from evseg.utils.errors import UserError


def read_volume(path: Path) -> Scan:
    """Read a volume as ``(channel, i, j, k)`` in the file's axis order, with an affine to RAS coordinates."""
    if get_suffix(path) in METAIMAGE_SUFFIXES:
        return _read_metaimage(path)
    return _read_nrrd(path) if get_suffix(path) in NRRD_SUFFIXES else _read_nifti(path)


def _create_scan(
    path: Path, array: NDArray[Any], affine: NDArray[Any], millimetres_per_unit: float = 1.0, header: Any = None
) -> Scan:
    """Create a scan from an ``(i, j, k, channel)`` array, whose trailing axes may be absent."""
    channel_axis_count = sum(size > 1 for size in array.shape[3:])
    if channel_axis_count > 1:
        raise UserError(f"{path}: has shape {array.shape}; expected three spatial axes and at most one channel axis.")
    if not abs(np.linalg.det(affine)) > 0:
        raise UserError(f"{path}: has a singular or non-finite affine. Save it with a valid affine.")
    spatial_shape = (*array.shape, 1)[:3]
    pixels = np.moveaxis(array.reshape(*spatial_shape, -1), -1, 0)
    spacing = tuple(float(size) * millimetres_per_unit for size in voxel_sizes(affine))
    return Scan(pixels, affine, spacing, header)


def _read_nifti(path: Path) -> Scan:
    image: Any = nibabel.load(path, mmap=False)
    check_size(path, image.shape, MAX_VOXELS)
    if not isinstance(image, nibabel.Nifti1Pair):  # Analyze and MGH, which are in millimetres
        header = nibabel.Nifti1Header()  # without a qform and an sform, it has the geometry of a plain Analyze file
        header.set_data_shape(image.shape)
        header["pixdim"][1:4] = voxel_sizes(image.affine)
        is_unpositioned = np.allclose(header.get_best_affine(), image.affine)
        return _create_scan(path, np.asanyarray(image.dataobj), image.affine, 1.0, header if is_unpositioned else None)
    unit = parse_length_unit(image.header.get_xyzt_units()[0], 1.0)
    return _create_scan(path, np.asanyarray(image.dataobj), image.affine, unit, image.header)


def _read_metaimage(path: Path) -> Scan:
    """A two-dimensional file is read as a 2D image, whose pixel size is unknown if it has ITK's default of 1."""
    import SimpleITK

    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO("MetaImageIO")
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    dimension = reader.GetDimension()
    check_size(path, reader.GetSize(), MAX_PIXELS if dimension == 2 else MAX_VOXELS)
    check_size(path, (*reader.GetSize(), reader.GetNumberOfComponents()), MAX_VOXELS)
    image = reader.Execute()
    channels_last = SimpleITK.GetArrayFromImage(image).reshape(*image.GetSize()[::-1], -1)
    channels_first = np.moveaxis(channels_last, -1, 0)
    spacing = image.GetSpacing()
    if dimension == 2:
        return Scan(channels_first, spacing=None if spacing == (1, 1) else spacing[::-1])
    matrix = np.reshape(image.GetDirection(), (dimension, dimension)) * spacing
    affine = _get_space_to_ras_matrix("LPS") @ from_matvec(matrix[:3, :3], image.GetOrigin()[:3])
    return _create_scan(path, channels_first.T, affine)


def _read_nrrd(path: Path) -> Scan:
    check_size(path, nrrd.read_header(str(path))["sizes"].tolist(), MAX_VOXELS)
    array, header = nrrd.read(str(path))
    default_directions = np.diag(header.get("spacings", [1.0] * array.ndim))
    directions = np.array(header.get("space directions", default_directions))
    is_spatial = np.isfinite(directions).all(1)
    spatial_dims = is_spatial.sum()
    array = np.moveaxis(array, np.flatnonzero(is_spatial), range(spatial_dims))

    matrix = np.eye(3)
    matrix[: directions.shape[1], :spatial_dims] = directions[is_spatial].T
    is_cell_centered = np.array(header.get("centerings", ["cell"] * array.ndim)) != "node"
    first_centers = header.get("axis mins", np.nan) + is_cell_centered * default_directions.diagonal() / 2
    origin = np.append(header.get("space origin", np.nan_to_num(first_centers[is_spatial])), [0.0] * 3)[:3]
    unit = parse_length_unit(header.get("space units", ["mm"])[0], 1.0)
    space = header.get("space", "LPS")
    affine = _get_space_to_ras_matrix(space) @ from_matvec(matrix * unit, origin * unit)
    return replace(_create_scan(path, array, affine), nrrd_space=space)


def _get_axis_codes(space: str) -> str:
    return "".join(word[0] for word in space.split("-")).upper() if "-" in space else space


def _get_space_to_ras_matrix(space: str) -> NDArray[Any]:
    """``space`` is the NRRD field, such as ``LPS`` or ``left-posterior-superior``. As in ITK, a space that is
    not anatomical, such as ``scanner-xyz``, is LPS.
    """
    signs = {"RAS": (1, 1), "LAS": (-1, 1)}.get(_get_axis_codes(space)[:3].upper(), (-1, -1))
    return np.diag([*signs, 1, 1])


def apply_nrrd_orientation(scan: Scan, plan: Plan | None) -> Scan:
    """Return ``scan`` with the affine that orients it for the network; see ``Plan.nrrd_orientation``.

    Pass the result only to ``to_canonical`` and ``from_canonical``. Outputs are written with the affine of ``scan``.
    """
    if plan is None or plan.nrrd_orientation == "itk" or scan.nrrd_space is None or scan.affine is None:
        return scan
    axis_codes = _get_axis_codes(scan.nrrd_space)
    signs = (-1 if axis_codes[:1] == "L" else 1, -1 if axis_codes[1:2] == "P" else 1)
    file_affine = _get_space_to_ras_matrix(scan.nrrd_space) @ scan.affine  # the matrix is its own inverse
    return replace(scan, affine=np.diag([*signs, 1, 1]) @ file_affine, nrrd_space=None)
