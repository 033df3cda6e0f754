"""Conversion between a file's axis order and the canonical (RAS) orientation, and grid comparison."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import voxel_sizes
from nibabel.orientations import apply_orientation, axcodes2ornt, inv_ornt_aff, io_orientation, ornt_transform
from numpy.typing import NDArray

from evseg.io.scan import Scan
from evseg.utils.errors import UserError

LPS_TO_RAS = np.diag([-1, -1, 1, 1])

_AFFINE_TOLERANCE_VOXELS = 0.01
_AFFINE_RELATIVE_TOLERANCE = 1e-4


def get_canonical_order(scan: Scan) -> list[int]:
    """Return the file's axis indices in the order right, anterior, superior; the identity for a 2D image."""
    if scan.affine is None:
        return list(range(len(scan.shape)))
    return io_orientation(scan.affine)[:, 0].argsort().tolist()


def get_canonical_shape(scan: Scan) -> tuple[int, ...]:
    """Return the spatial shape of ``scan`` in canonical axis order."""
    return tuple(scan.shape[axis] for axis in get_canonical_order(scan))


def to_canonical(array: NDArray[Any], scan: Scan) -> NDArray[Any]:
    """Permute and flip a ``(channel, *spatial)`` array from the axes of ``scan`` to the RAS orientation."""
    if scan.affine is None:
        return array
    channels_last = np.moveaxis(array, 0, -1)
    reoriented = apply_orientation(channels_last, io_orientation(scan.affine))
    return np.moveaxis(reoriented, -1, 0)


def from_canonical(array: NDArray[Any], scan: Scan) -> NDArray[Any]:
    """Invert :func:`to_canonical` for a ``(*spatial)`` array, which has no channel axis."""
    if scan.affine is None:
        return array
    orientation = ornt_transform(axcodes2ornt("RAS"), io_orientation(scan.affine))
    return apply_orientation(array, orientation)


def reorient_like(scan: Scan, reference: Scan) -> Scan:
    """Permute and flip the axes of a volume to those of ``reference``. Every voxel keeps its position."""
    if scan.affine is None or reference.affine is None:
        return scan
    orientation = io_orientation(np.linalg.inv(reference.affine) @ scan.affine)
    pixels = np.moveaxis(apply_orientation(np.moveaxis(scan.pixels, 0, -1), orientation), -1, 0)
    spacing = scan.spacing and tuple(scan.spacing[axis] for axis in orientation[:, 0].argsort())
    return replace(scan, pixels=pixels, affine=scan.affine @ inv_ornt_aff(orientation, scan.shape), spacing=spacing)


def check_aligned(scan: Scan, path: Path, reference: Scan, reference_path: Path) -> None:
    """Raise a :class:`UserError` unless ``scan`` has the shape and the affine of ``reference``."""
    if scan.shape != reference.shape:
        raise UserError(
            f"{path}: its size {scan.shape} differs from the size {reference.shape} of {reference_path}. Resample it."
        )
    if scan.affine is None or reference.affine is None:
        return
    tolerance = _AFFINE_TOLERANCE_VOXELS * voxel_sizes(reference.affine).min()
    if not np.allclose(scan.affine, reference.affine, rtol=_AFFINE_RELATIVE_TOLERANCE, atol=tolerance):
        raise UserError(f"{path}: its affine differs from that of {reference_path}. Resample it onto that grid.")
