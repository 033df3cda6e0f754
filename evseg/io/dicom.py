"""Reads DICOM headers into one record per frame, for classic and enhanced multi-frame files alike."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evseg.io.paths import DICOM_SUFFIXES, get_suffix
from evseg.io.scan import wrap_read_errors
from evseg.utils.errors import UserError, require_extra

_PREAMBLE_BYTES = 128
_MAGIC = b"DICM"
_SLIDE_CLASS_UID = "1.2.840.10008.5.1.4.1.1.77.1.6"
_SECONDARY_CAPTURE_CLASS_UID = "1.2.840.10008.5.1.4.1.1.7"
_NON_IMAGE_MODALITIES = ("SEG", "RTSTRUCT", "RTDOSE", "RTPLAN", "SR", "PR", "KO")
_PROJECTION_MODALITIES = ("CR", "DX", "RF", "XA", "IO", "PX")
_LOCALIZER_TYPE_PATTERN = re.compile(r"LOCALIZER|SCOUT|SURVIEW|TOPOGRAM")
_LOCALIZER_DESCRIPTION_PATTERN = re.compile(r"locali[sz]er|scout|3[- ]?pl(ane)?[ _]loc", re.IGNORECASE)
"""MR scanners mark a localizer only in SeriesDescription."""
_ULTRASOUND_TISSUE_FORMAT = 1
_ULTRASOUND_CENTIMETRE_UNIT = 3
_FUNCTIONAL_GROUPS = (
    *("PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence", "FrameContentSequence"),
    *("PixelValueTransformationSequence", "MREchoSequence", "MRImageFrameTypeSequence", "CTImageFrameTypeSequence"),
    *("SegmentIdentificationSequence", "DerivationImageSequence"),
)


@dataclass(frozen=True, eq=False)
class Frame:
    """One image plane of a DICOM file.

    Attributes:
        index: zero-based, within the file.
        shape: rows, columns and samples per pixel.
        position: ImagePositionPatient in LPS millimetres. None for a projection, an ultrasound image or a photograph.
        orientation: ``(2, 3)``: the directions of increasing row index and of increasing column index.
        spacing: between rows and between columns, in millimetres.
        thickness: in millimetres, if it is positive.
        rescale: the slope and intercept that give the modality's units.
        contrast: differs between echoes, and between magnitude and phase.
        time_order: sorts the frames that have one position and contrast.
        problem: why the file cannot be read. It is raised when its case is read.
    """

    path: Path
    index: int = 0
    series_uid: str = ""
    modality: str = ""
    class_uid: str = ""
    instance_uid: str = ""
    instance_number: int | None = None
    acquisition_number: float = 0
    is_multiframe: bool = False
    is_localizer: bool = False
    shape: tuple[int, ...] = (0, 0, 0)
    position: NDArray[np.float64] | None = None
    orientation: NDArray[np.float64] | None = None
    spacing: tuple[float, ...] | None = None
    thickness: float | None = None
    rescale: tuple[float, float] = (1, 0)
    contrast: tuple[Any, ...] = ()
    time_order: tuple[float, ...] = ()
    problem: str | None = None

    @property
    def is_slide(self) -> bool:
        return self.class_uid == _SLIDE_CLASS_UID

    @property
    def is_secondary_capture(self) -> bool:
        return f"{self.class_uid}.".startswith(f"{_SECONDARY_CAPTURE_CLASS_UID}.")


def is_dicom(path: Path) -> bool:
    """Return whether ``path`` has a DICOM suffix or preamble."""
    if get_suffix(path) in DICOM_SUFFIXES:
        return True
    with suppress(OSError), path.open("rb") as file:
        return file.read(_PREAMBLE_BYTES + len(_MAGIC))[_PREAMBLE_BYTES:] == _MAGIC
    return False


def list_dicom_files(directory: Path) -> Iterator[Path]:
    """Yield the DICOM files under ``directory`` at any depth, without hidden files."""
    paths = sorted(directory.rglob("[!.]*"))
    return (path for path in paths if path.is_file() and is_dicom(path))


def read_dataset(path: Path, *, with_pixels: bool = False) -> Any:
    """Return a pydicom dataset. Archives also store files without a preamble and a file meta header."""
    with require_extra("dicom"):
        import pydicom
    with wrap_read_errors(path):
        return pydicom.dcmread(path, stop_before_pixels=not with_pixels, force=True)


class FrameAttributes:
    """Looks up a frame's attribute in its own functional groups, then in the shared ones, then in the dataset."""

    def __init__(self, dataset: Any, index: int) -> None:
        groups = [
            *(dataset.get("PerFrameFunctionalGroupsSequence") or [])[index : index + 1],
            *(dataset.get("SharedFunctionalGroupsSequence") or []),
        ]
        self._sources = [item for group in groups for name in _FUNCTIONAL_GROUPS for item in group.get(name) or []]
        self._sources.append(dataset)

    def get_value(self, *keywords: str) -> Any:
        """Return the value of the first of ``keywords`` that is present and not empty, or None."""
        values = (source.get(keyword) for keyword in keywords for source in self._sources)
        return next((value for value in values if value not in (None, "")), None)

    def get_numbers(self, count: int, *keywords: str) -> NDArray[np.float64] | None:
        with suppress(ValueError, TypeError):
            numbers = np.array(self.get_value(*keywords), float).ravel()
            return numbers if len(numbers) == count and np.isfinite(numbers).all() else None
        return None

    def get_number(self, *keywords: str, default: Any = 0) -> Any:
        numbers = self.get_numbers(1, *keywords)
        return default if numbers is None else float(numbers[0])


def _get_spacing(attributes: FrameAttributes) -> tuple[float, ...] | None:
    spacing = attributes.get_numbers(2, "PixelSpacing", "ImagerPixelSpacing")
    if spacing is not None:
        return tuple(spacing.tolist()) if spacing.min() > 0 else None
    region_spacings = {
        (10 * abs(region.PhysicalDeltaY), 10 * abs(region.PhysicalDeltaX))
        for region in attributes.get_value("SequenceOfUltrasoundRegions") or []
        if region.get("RegionSpatialFormat", _ULTRASOUND_TISSUE_FORMAT) == _ULTRASOUND_TISSUE_FORMAT
        and region.get("PhysicalUnitsXDirection") == region.get("PhysicalUnitsYDirection")
        and region.get("PhysicalUnitsXDirection") == _ULTRASOUND_CENTIMETRE_UNIT
        and region.get("PhysicalDeltaX")
        and region.get("PhysicalDeltaY")
    }
    return region_spacings.pop() if len(region_spacings) == 1 else None


def _create_frame(file_frame: Frame, dataset: Any, index: int) -> Frame:
    attributes = FrameAttributes(dataset, index)
    position = attributes.get_numbers(3, "ImagePositionPatient")
    cosines = attributes.get_numbers(6, "ImageOrientationPatient")
    orientation = None if cosines is None else cosines.reshape(2, 3)[::-1]
    spacing = _get_spacing(attributes)
    has_plane = position is not None and orientation is not None and spacing and np.cross(*orientation).any()
    if not has_plane or dataset.get("Modality") in _PROJECTION_MODALITIES:
        position = orientation = None
    image_type = str(attributes.get_value("FrameType", "ImageType"))
    is_mr = dataset.get("Modality") == "MR"
    has_localizer_description = is_mr and _LOCALIZER_DESCRIPTION_PATTERN.search(str(dataset.get("SeriesDescription")))
    problem = None
    if "MOSAIC" in image_type:
        problem = f"{file_frame.path}: is a Siemens mosaic of several slices. Convert the series with dcm2niix."
    elif position is None and int(dataset.get("NumberOfFrames") or 1) > 1:
        problem = (
            f"{file_frame.path}: has {dataset.NumberOfFrames} frames without ImagePositionPatient, as a cine loop "
            "does. Save each frame as a file, or convert a volume to NIfTI."
        )
    return replace(
        file_frame,
        index=index,
        acquisition_number=attributes.get_number("AcquisitionNumber"),
        is_localizer=bool(_LOCALIZER_TYPE_PATTERN.search(image_type) or has_localizer_description),
        position=position,
        orientation=orientation,
        spacing=spacing,
        thickness=abs(attributes.get_number("SliceThickness") or attributes.get_number("SpacingBetweenSlices")) or None,
        rescale=(attributes.get_number("RescaleSlope") or 1, attributes.get_number("RescaleIntercept")),
        contrast=(
            attributes.get_number("EchoNumbers"),
            attributes.get_number("EffectiveEchoTime", "EchoTime"),
            image_type + str(attributes.get_value("ComplexImageComponent")) if is_mr else "",
        ),
        time_order=(
            attributes.get_number("TemporalPositionIndex", "TemporalPositionIdentifier"),
            attributes.get_number("TriggerTime"),
            file_frame.instance_number or 0,
            index,
        ),
        problem=problem,
    )


def _parse_frames(path: Path, dataset: Any) -> list[Frame]:
    class_uid = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    if dataset.get("Modality") in _NON_IMAGE_MODALITIES:
        return []
    if "BitsAllocated" not in dataset:
        if not class_uid or "Image Storage" in class_uid.name:
            raise ValueError("its DICOM header is incomplete")
        return []
    instance_number = FrameAttributes(dataset, 0).get_number("InstanceNumber", default=None)
    file_frame = Frame(
        path,
        series_uid=str(dataset.get("SeriesInstanceUID", "")),
        modality=str(dataset.get("Modality") or ""),
        class_uid=str(class_uid or ""),
        instance_uid=str(dataset.get("SOPInstanceUID", "")),
        instance_number=None if instance_number is None else int(instance_number),
        is_multiframe="PerFrameFunctionalGroupsSequence" in dataset,
        shape=(dataset.Rows, dataset.Columns, dataset.get("SamplesPerPixel", 1)),
    )
    if file_frame.is_slide:
        is_level = "VOLUME" in dataset.get("ImageType", "VOLUME")
        level_shape = (dataset.TotalPixelMatrixRows, dataset.TotalPixelMatrixColumns)
        return [replace(file_frame, shape=level_shape if is_level else (0, 0))]
    frame_count = len(dataset.get("PerFrameFunctionalGroupsSequence") or [None])
    frames = [_create_frame(file_frame, dataset, index) for index in range(frame_count)]
    if frame_count != int(dataset.get("NumberOfFrames") or 1) and not frames[0].problem:
        raise ValueError(f"it has {dataset.NumberOfFrames} frames, but positions for {frame_count}")
    return frames[:1] if frames[0].problem else frames


def read_frames(paths: Sequence[Path]) -> list[Frame]:
    """Return the frames of each image file. A slide's file and an unreadable file have one; a report has none."""
    frames = []
    for path in paths:
        try:
            with wrap_read_errors(path):
                frames += _parse_frames(path, read_dataset(path))
        except UserError as error:
            frames.append(Frame(path, problem=str(error)))
    return frames
