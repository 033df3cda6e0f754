"""The in-memory representation of a 2D image or a volume, and the validation that all readers share."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from evseg.utils.errors import UserError

MAX_PIXELS = 50_000_000
MAX_VOXELS = 500_000_000

_MILLIMETRES_PER_UNIT = {
    r"m|met(er|re)s?": 1e3,
    r"cm|centimet(er|re)s?": 10.0,
    r"mm|millimet(er|re)s?": 1.0,
    r"[u\u03bc]m|microns?|mi[ck]romet(er|re)s?": 1e-3,
    r"nm|nanomet(er|re)s?": 1e-6,
    r"\u00e5|angstroms?": 1e-7,
    r"pm|picomet(er|re)s?": 1e-9,
}
"""Keys match case-folded spellings. Inches are absent, because image editors use them for print sizes."""

UNIT_RANGE_LIMIT = 1.5
"""A floating-point image whose maximum does not exceed this value has the nominal range [0, 1]."""

_BIT_DEPTHS = (8, 10, 12, 14, 16)


@dataclass(frozen=True)
class Scan:
    """A 2D image or a volume, with its metadata.

    Attributes:
        pixels: ``(channel, row, column)`` for a 2D image; ``(channel, i, j, k)`` in the file's axis order for a volume.
        affine: maps a volume's voxel indices to RAS coordinates, in the file's unit. None for a 2D image.
        spacing: the spacing of each axis in millimetres, if the file specifies it.
        header: the NIfTI header or the DICOM frames, used to write outputs with the same geometry.
        palette: ``(index, 3)`` RGB colors, if the file is a palette mask.
        segment_names: the name of each value, if the file is a 3D Slicer segmentation or an annotation.
        has_undeclared_axis: whether the file leaves open if its planes are channels or slices. See
            :func:`resolve_undeclared_axis`.
        is_single_slice: whether it is one DICOM slice, which is also valid as a 2D image.
        white_level: the value of full intensity, if ``pixels`` is a region of a larger image.
        note: what the worklist says about how the file was read.
        is_annotation: whether this is a mask whose classes are identified only by ``segment_names``. Its pixels may
            be ``IGNORE_INDEX``.
        instances: ``(*spatial)`` object ids, if the annotation distinguishes objects.
        nrrd_space: the ``space`` field of an NRRD file.
    """

    pixels: NDArray[Any]
    affine: NDArray[np.float64] | None = None
    spacing: tuple[float, ...] | None = None
    header: Any = None
    palette: NDArray[np.uint8] | None = None
    has_undeclared_axis: bool = False
    segment_names: dict[int, str] | None = None
    is_single_slice: bool = False
    white_level: float | None = None
    note: str | None = None
    nrrd_space: str | None = None
    is_annotation: bool = False
    instances: NDArray[np.int32] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The spatial shape."""
        return self.pixels.shape[1:]


def parse_length_unit(name: object, default: float) -> float:
    """Return the millimetres per unit, or ``default`` if ``name`` is no metric unit. ImageJ's escapes are decoded."""
    text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), str(name)).strip().casefold()
    return next((size for pattern, size in _MILLIMETRES_PER_UNIT.items() if re.fullmatch(pattern, text)), default)


def create_stack_scan(planes: NDArray[Any], spacing: tuple[float, ...] | None = None) -> Scan:
    """Return ``(channel, plane, row, column)`` as a volume with ITK's axes. ``spacing`` is in the order x, y, z."""
    width, height, depth = spacing or (1.0, 1.0, 1.0)
    return Scan(planes.transpose(0, 3, 2, 1), np.diag([-width, -height, depth, 1.0]), spacing)


def resolve_undeclared_axis(scan: Scan, spatial_dims: int) -> Scan:
    """Read an undeclared axis as channels if ``spatial_dims`` is 2, and as slices if it is 3.

    The caller takes ``spatial_dims`` from the case's mask or from the model. Other scans are returned unchanged.
    """
    if scan.is_single_slice and spatial_dims == 2 and scan.spacing:
        return Scan(scan.pixels[:, 0], spacing=scan.spacing[1:], header=scan.header)
    if not scan.has_undeclared_axis or len(scan.shape) == spatial_dims:
        return scan
    if spatial_dims == 3:
        return replace(create_stack_scan(scan.pixels[None]), has_undeclared_axis=True)
    planes = scan.pixels[0].T
    is_channels_last = planes.shape[-1] < min(planes.shape[:-1])
    return Scan(np.moveaxis(planes, -1, 0) if is_channels_last else planes, has_undeclared_axis=True)


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception in the block to a :class:`UserError` that names ``path``."""
    try:
        yield
    except UserError:
        raise
    except Image.DecompressionBombError as error:
        raise _create_size_error(path, "the image size", MAX_PIXELS) from error
    except Exception as error:  # decoders raise anything from EOFError to struct.error
        cause = " ".join(str(error).split()) or type(error).__name__
        raise UserError(f"{path}: cannot be read ({cause}). Save or copy the file again, or remove it.") from error


def _create_size_error(path: Path, size_description: str, limit: int) -> UserError:
    advice = "Crop it"
    if limit == MAX_PIXELS:
        advice += ", or save it as a tiled TIFF, which inference reads as a whole-slide image"
    return UserError(f"{path}: {size_description} exceeds the limit of {limit // 10**6} million pixels. {advice}.")


def check_size(path: Path, shape: Sequence[int], limit: int) -> None:
    """Raise a :class:`UserError` if ``shape`` has more than ``limit`` elements."""
    if math.prod(shape) > limit:
        raise _create_size_error(path, "size " + " x ".join(map(str, shape)), limit)


def validate_scan(scan: Scan, source: object) -> Scan:
    """Check that the pixels are finite real numbers, and return the scan in native byte order.

    ``source`` identifies the scan in error messages.
    """
    pixels = scan.pixels.astype(scan.pixels.dtype.newbyteorder("="), copy=False)
    if pixels.dtype.kind not in "biuf":
        raise UserError(
            f"{source}: has the unsupported dtype {pixels.dtype}. Save each channel with an integer or float dtype."
        )
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        non_finite_count = int((~np.isfinite(pixels)).sum())
        raise UserError(
            f"{source}: has {non_finite_count} NaN or infinite values. Replace them, e.g. with the background value."
        )
    return replace(scan, pixels=pixels)


def get_white_level(pixels: NDArray[Any]) -> float:
    """Return the pixel value of full intensity, inferred from the dtype and the maximum.

    Cameras store 10, 12 or 14 bits in 16-bit files, and floating-point images range to 1 or to 255.
    """
    if pixels.dtype == np.uint8:
        return 255.0
    maximum = float(pixels.max())
    if pixels.dtype.kind in "fb" and maximum <= UNIT_RANGE_LIMIT:
        return 1.0
    for bit_depth in _BIT_DEPTHS:
        if maximum < 2**bit_depth:
            return 2.0**bit_depth - 1
    return maximum


def composite_on_white(pixels: NDArray[Any]) -> NDArray[Any]:
    """Alpha-composite ``pixels`` on a white background. The last channel is alpha; it is dropped if constant."""
    color = pixels[:-1]
    alpha = pixels[-1]
    if alpha.min() == alpha.max():
        return color
    opacity = alpha / np.float32(get_white_level(alpha))
    return (color * opacity + get_white_level(color) * (1 - opacity)).astype(pixels.dtype)
