"""Reads DICOM SEG and RTSTRUCT files as masks on the grid of their image, which need not be DICOM."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import apply_affine
from numpy.typing import NDArray

from evseg.io.annotations import SegmentCanvas
from evseg.io.dicom import FrameAttributes, is_dicom, read_dataset
from evseg.io.dicom_scan import DicomSource, expand_frames
from evseg.io.geometry import LPS_TO_RAS
from evseg.io.paths import SCAN_SUFFIXES, get_suffix
from evseg.io.polygons import rasterize_rings
from evseg.io.scan import Scan, wrap_read_errors
from evseg.utils.errors import UserError, require_extra

_MODALITY_TAG = 0x00080060
_CONTOUR_DATA_TAG = 0x30060050
_SLICE_TOLERANCE = 0.25
_PIXEL_TOLERANCE = 0.25
_MIN_HOLE_OVERLAP = 0.9
_MIN_STRIPED_SLICE_COUNT = 5
_XOR_TYPE = "CLOSEDPLANAR_XOR"


def is_dicom_label(path: Path) -> bool:
    """Return whether ``path`` is a SEG or an RTSTRUCT file. Only the start of its header is read."""
    if get_suffix(path) in SCAN_SUFFIXES or path.is_dir() or not is_dicom(path):
        return False
    with require_extra("dicom"):
        from pydicom.filereader import read_partial
    with suppress(Exception), path.open("rb") as file:  # a corrupt file is reported when it is read
        header = read_partial(file, lambda tag, *_: tag > _MODALITY_TAG, force=True)
        return header.get("Modality") in ("SEG", "RTSTRUCT")
    return False


def list_referenced_series(dataset: Any) -> set[str]:
    """Return the SeriesInstanceUID of each series that a SEG or an RTSTRUCT was drawn on."""
    series = list(dataset.get("ReferencedSeriesSequence") or [])
    for frame_of_reference in dataset.get("ReferencedFrameOfReferenceSequence") or []:
        for study in frame_of_reference.get("RTReferencedStudySequence") or []:
            series += study.get("RTReferencedSeriesSequence") or []
    return {str(item.SeriesInstanceUID) for item in series if item.get("SeriesInstanceUID")}


def _check_frame_of_reference(path: Path, dataset: Any, source: DicomSource) -> None:
    """Coordinates alone would also fit the image of another patient from the same scanner."""
    frame = source.frames[0]
    series_uids = list_referenced_series(dataset)
    if frame.series_uid in series_uids:
        return
    items = [dataset, *(dataset.get("ReferencedFrameOfReferenceSequence") or [])]
    uids = {item.get("FrameOfReferenceUID") for item in items} - {None, ""}
    if (uids or series_uids) and read_dataset(frame.path).get("FrameOfReferenceUID") not in uids:
        raise UserError(
            f"{path}: refers to another series and frame of reference than {frame.path}. Pair it with its own image."
        )


class _SourceGrid:
    """The voxels of an image. For a resampled DICOM series, its first axis has the original frames."""

    def __init__(self, path: Path, scan: Scan) -> None:
        self.path = path
        self.scan = scan
        self.source = scan.header if isinstance(scan.header, DicomSource) else None
        self.shape = (len(self.source.frames), *scan.shape[-2:]) if self.source else scan.shape
        self._used_slices: set[int] = set()

    def _to_indices(self, points: NDArray[Any]) -> NDArray[Any]:
        if self.scan.affine is None:
            raise UserError(f"{self.path}: is in patient coordinates, but its image has no position. Use a PNG mask.")
        indices = apply_affine(np.linalg.inv(self.scan.affine) @ LPS_TO_RAS, points)
        if self.source:
            coordinates = self.source.slice_coordinates
            excess = indices[:, 0] - indices[:, 0].clip(0, coordinates[-1])
            indices[:, 0] = np.interp(indices[:, 0], coordinates, range(len(coordinates))) + excess
        return indices

    def locate_plane(self, points: NDArray[Any]) -> tuple[tuple[Any, ...], NDArray[Any]] | None:
        """Return the index of the slice that holds coplanar LPS ``points``, and their ``(point, 2)`` coordinates in it.

        The result is None for a plane beside an image that is one slice of a series.
        """
        indices = self._to_indices(points)
        axis = int(np.ptp(indices, axis=0).argmin())
        index = round(indices[:, axis].mean())
        is_on_slice = np.abs(indices[:, axis] - index).max() <= _SLICE_TOLERANCE and 0 <= index < self.shape[axis]
        if not is_on_slice:
            if self.scan.is_single_slice and axis == 0:
                return None
            position = ", ".join(f"{value:.1f}" for value in points[0])
            raise UserError(
                f"{self.path}: its plane at ({position}) mm is no slice of the image. Pair it with the complete series "
                "that it was drawn on, or resample it onto the image."
            )
        self._used_slices.add(index)
        return (*[slice(None)] * axis, index), np.delete(indices, axis, 1)

    def check_slice_step(self, dataset: Any) -> None:
        """Refuse a label from a series with thicker slices, which would give a striped mask."""
        is_own_series = self.source and self.source.frames[0].series_uid in list_referenced_series(dataset)
        if is_own_series or len(self._used_slices) < _MIN_STRIPED_SLICE_COUNT:
            return
        if (step := np.gcd.reduce(np.diff(sorted(self._used_slices)))) > 1:
            raise UserError(f"{self.path}: labels only one slice in {step} of the image. Resample it onto the image.")


def _read_contour_points(contour: Any) -> NDArray[np.float64]:
    """pydicom would create an object for each number, which is many times slower."""
    text = contour.get_item(_CONTOUR_DATA_TAG).value or b""
    return np.array(text.rstrip(b"\0 ").split(b"\\") if text else [], float).reshape(-1, 3)


def _fill_contours(rings: Sequence[NDArray[Any]], shape: Sequence[int], is_xor: bool) -> NDArray[np.bool_]:
    """A contour inside another one is a hole. Without ``is_xor``, contours that overlap in part are united."""
    plane = np.zeros(shape, bool)
    unique_rings = {ring.tobytes(): ring for ring in rings}.values()
    regions = [rasterize_rings([ring], shape) for ring in (rings if is_xor else unique_rings)]
    for box, is_inside in sorted(regions, key=lambda region: -np.count_nonzero(region[1])):
        if is_xor or np.count_nonzero(plane[box] & is_inside) >= _MIN_HOLE_OVERLAP * np.count_nonzero(is_inside):
            plane[box] ^= is_inside
        else:
            plane[box] |= is_inside
    return plane


def _read_rtstruct(dataset: Any, grid: _SourceGrid, selection: Sequence[str]) -> SegmentCanvas:
    """An ROI without a closed contour, such as an isocenter, has no volume."""
    names = {int(roi.ROINumber): str(roi.ROIName or "").strip() for roi in dataset.StructureSetROISequence}
    canvas = SegmentCanvas(grid.path, grid.shape, list(names.values()), selection)
    for roi in dataset.ROIContourSequence:
        name = names[int(roi.ReferencedROINumber)]
        contours = [item for item in roi.get("ContourSequence") or [] if item.ContourGeometricType.startswith("CLOSED")]
        rings_by_slice = defaultdict(list)
        for contour in contours if name in canvas.values else ():
            points = _read_contour_points(contour)
            if len(points) >= 3 and (location := grid.locate_plane(points)):
                rings_by_slice[len(location[0]), location[0][-1]].append(location)
        for locations in rings_by_slice.values():
            boxes, rings = zip(*locations, strict=True)
            is_xor = contours[0].ContourGeometricType == _XOR_TYPE
            canvas.add_segment(name, boxes[0], _fill_contours(rings, canvas.pixels[boxes[0]].shape, is_xor))
    return canvas


def _list_frame_segments(dataset: Any, names: dict[int, str], index: int) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    from pydicom.pixels import pixel_array

    number = FrameAttributes(dataset, index).get_value("ReferencedSegmentNumber")
    if dataset.SegmentationType == "LABELMAP":
        pixels = pixel_array(dataset, index=index)
        yield from ((names[value], pixels == value) for value in np.unique(pixels).tolist() if value in names)
    elif number in names:
        is_fractional = dataset.SegmentationType == "FRACTIONAL"
        threshold = dataset.MaximumFractionalValue / 2 if is_fractional else 0
        yield names[number], pixel_array(dataset, index=index) > threshold


def _place_frame(dataset: Any, index: int, is_inside: NDArray[np.bool_], grid: _SourceGrid) -> tuple[Any, Any] | None:
    """Return the index of a frame's slice, and the frame's pixels on it. They may be cropped, flipped or transposed."""
    attributes = FrameAttributes(dataset, index)
    if grid.source and grid.scan.affine is None:  # a radiograph or an ultrasound image
        derivations = attributes.get_value("SourceImageSequence") or []
        uids = {item.ReferencedSOPInstanceUID for item in derivations}
        if uids and grid.source.frames[0].instance_uid not in uids:
            return None
        if is_inside.shape != grid.shape[1:]:
            raise UserError(f"{grid.path}: its size {is_inside.shape} differs from the image's {grid.shape[1:]}.")
        return 0, is_inside
    position = attributes.get_numbers(3, "ImagePositionPatient")
    cosines = attributes.get_numbers(6, "ImageOrientationPatient")
    spacing = attributes.get_numbers(2, "PixelSpacing")
    if position is None or cosines is None or spacing is None:
        raise UserError(f"{grid.path}: has no position in the patient. Pair it with the DICOM image that it refers to.")
    offsets = np.array([(0, 0), *np.diag(is_inside.shape)])
    location = grid.locate_plane(position + (offsets * spacing) @ cosines.reshape(2, 3)[::-1])
    if location is None:
        return None
    box, corners = location
    origin, steps = corners[0].round(), ((corners[1:] - corners[0]) / np.c_[is_inside.shape].T).round()
    indices = (origin + np.argwhere(is_inside) @ steps).astype(int)
    plane = np.zeros(np.delete(grid.shape, len(box) - 1), bool)
    is_on_grid = np.abs(origin + offsets @ steps - corners).max() <= _PIXEL_TOLERANCE and np.abs(steps).sum() == 2
    if not is_on_grid or indices.min() < 0 or (indices.max(0) >= plane.shape).any():
        raise UserError(f"{grid.path}: its pixels are not those of the image. Resample it onto the image's grid.")
    plane[tuple(indices.T)] = True
    return box, plane


def _read_seg(dataset: Any, grid: _SourceGrid, selection: Sequence[str]) -> SegmentCanvas:
    """Segment 0 of a label map is its background."""
    segments = [item for item in dataset.SegmentSequence if item.SegmentNumber]
    names = {int(item.SegmentNumber): str(item.SegmentLabel).strip() for item in segments}
    if dataset.get("Manufacturer") == "evseg" and str(dataset.get("SeriesDescription")).startswith("evseg review"):
        raise UserError(f"{grid.path}: is evseg's review region, and not a label. Use the file that ends in _seg.dcm.")
    canvas = SegmentCanvas(grid.path, grid.shape, list(names.values()), selection)
    names = {number: name for number, name in names.items() if name in canvas.values}
    for index in range(int(dataset.get("NumberOfFrames") or 1)):
        for name, is_inside in _list_frame_segments(dataset, names, index):
            if is_inside.any() and (placed := _place_frame(dataset, index, is_inside, grid)):
                canvas.add_segment(name, *placed)
    return canvas


def read_dicom_mask(path: Path, scan: Scan, selection: Sequence[str] = ()) -> Scan:
    """Return a SEG or an RTSTRUCT on the grid of ``scan``. See :class:`SegmentCanvas` for ``selection``."""
    dataset = read_dataset(path, with_pixels=True)
    grid = _SourceGrid(path, scan)
    with wrap_read_errors(path):
        if grid.source:
            _check_frame_of_reference(path, dataset, grid.source)
        canvas = (_read_seg if dataset.Modality == "SEG" else _read_rtstruct)(dataset, grid, selection)
        grid.check_slice_step(dataset)
    pixels = expand_frames(canvas.pixels[None], scan) if grid.source and scan.affine is not None else canvas.pixels
    return Scan(pixels.reshape(1, *scan.shape), scan.affine, segment_names=canvas.names, is_annotation=True)
