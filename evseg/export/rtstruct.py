"""RTSTRUCT output for a case that was read from DICOM slices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy import ndimage

from evseg import __version__
from evseg.export.dicom_seg import UTF8_CHARACTER_SET, clean_text, copy_study_attributes, create_reference
from evseg.export.geojson import trace_polygons
from evseg.export.layers import get_outline_colors
from evseg.export.result import CaseResult
from evseg.io.dicom import Frame, read_dataset
from evseg.io.dicom_scan import DicomSource, select_frames
from evseg.io.masks import to_class_indices
from evseg.utils.files import open_atomic

_SERIES_NUMBER = 902
_STUDY_CLASS_UID = "1.2.840.10008.3.1.2.3.1"
_CHANNEL_OFFSETS = (0.24, 0.26)
"""The sides of a keyhole channel, from the top of a pixel row. It then contains no pixel center."""


def _create_item(**attributes: Any) -> Any:
    import pydicom

    item: Any = pydicom.Dataset()
    item.update(attributes)
    return item


def trace_keyhole_rings(mask: NDArray[np.bool_]) -> Iterator[NDArray[np.float64]]:
    """Yield ``(point, 2)`` rows and columns of simple polygons that contain exactly the mask's pixel centers.

    A narrow channel joins each hole to the background on its left: the keyhole technique of DICOM PS3.3 C.8.8.6.3.
    """
    for polygon in shapely.get_parts(trace_polygons(mask)):
        channels = []
        for hole in polygon.interiors:
            points = shapely.get_coordinates(hole)
            x, y = points[np.lexsort(points.T)[0]]
            left = np.flatnonzero(~mask[int(y), : int(x)]).max(initial=-1) + 0.5
            channels.append(shapely.box(left, y + _CHANNEL_OFFSETS[0], x, y + _CHANNEL_OFFSETS[1]))
        opened = polygon.difference(shapely.union_all(channels)) if channels else polygon
        for ring in shapely.get_rings(shapely.get_parts(opened)):
            yield shapely.get_coordinates(ring)[:-1, ::-1] - 0.5


def _create_frame_reference(frame: Frame) -> Any:
    reference = create_reference(frame)
    if frame.is_multiframe:
        reference.ReferencedFrameNumber = frame.index + 1
    return reference


def _create_contour(frame: Frame, ring: NDArray[np.float64]) -> Any:
    assert frame.position is not None and frame.orientation is not None and frame.spacing
    points = frame.position + (ring * frame.spacing) @ frame.orientation
    contour = _create_item(
        ContourImageSequence=[_create_frame_reference(frame)],
        ContourGeometricType="CLOSED_PLANAR",
        NumberOfContourPoints=len(points),
    )
    # An implicit VR file stores these bytes as they are. pydicom would create an object for each number.
    text = "\\".join(map(str, points.round(4).ravel().tolist()))
    contour.add_new("ContourData", "OB", (text + " " * (len(text) % 2)).encode())
    return contour


def _trace_contours(class_indices: NDArray[Any], frames: Sequence[Frame], class_count: int) -> list[list[Any]]:
    contours: list[list[Any]] = [[] for _ in range(class_count)]
    for frame, plane in zip(frames, class_indices, strict=True):
        for index, box in enumerate(ndimage.find_objects(plane)):
            for ring in trace_keyhole_rings(plane[box] == index + 1) if box else ():
                contours[index].append(_create_contour(frame, np.add(ring, (box[0].start, box[1].start))))
    return contours


def _create_structure_set(frames: Sequence[Frame]) -> Any:
    """Return the dataset without its ROIs."""
    from pydicom.dataset import FileMetaDataset
    from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage, generate_uid

    header = read_dataset(frames[0].path)
    study_attributes = copy_study_attributes(header)
    frame_of_reference_uid = header.get("FrameOfReferenceUID") or generate_uid()
    series = _create_item(
        SeriesInstanceUID=frames[0].series_uid or generate_uid(),
        ContourImageSequence=list(map(_create_frame_reference, frames)),
    )
    study = _create_item(
        ReferencedSOPClassUID=_STUDY_CLASS_UID,
        ReferencedSOPInstanceUID=study_attributes["StudyInstanceUID"],
        RTReferencedSeriesSequence=[series],
    )
    dataset = _create_item(
        **study_attributes,
        SpecificCharacterSet=UTF8_CHARACTER_SET,
        SOPClassUID=RTStructureSetStorage,
        SOPInstanceUID=generate_uid(),
        Modality="RTSTRUCT",
        SeriesInstanceUID=generate_uid(),
        SeriesNumber=_SERIES_NUMBER,
        SeriesDescription="evseg contours, for research use",
        InstanceNumber=1,
        OperatorsName=None,
        Manufacturer="evseg",
        SoftwareVersions=__version__,
        FrameOfReferenceUID=frame_of_reference_uid,
        PositionReferenceIndicator=None,
        StructureSetLabel="evseg",
        StructureSetDate=None,
        StructureSetTime=None,
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[
            _create_item(FrameOfReferenceUID=frame_of_reference_uid, RTReferencedStudySequence=[study])
        ],
    )
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian  # an explicit VR limits a contour to 64 kB
    return dataset


def write_rtstruct(result: CaseResult, case_directory: Path) -> None:
    """Write ``_rtstruct.dcm``, with an ROI for each class and contours on the source's frames. It has patient data."""
    source = result.scan.header
    if not isinstance(source, DicomSource) or source.frames[0].position is None:
        return
    planes = select_frames(result.maps.seg, result.scan)
    names = result.plan.class_names[1:]
    all_contours = _trace_contours(to_class_indices(planes, result.plan.class_values), source.frames, len(names))
    dataset = _create_structure_set(source.frames)
    dataset.StructureSetROISequence = [
        _create_item(
            ROINumber=number,
            ReferencedFrameOfReferenceUID=dataset.FrameOfReferenceUID,
            ROIName=clean_text(name, "LO"),
            ROIGenerationAlgorithm="AUTOMATIC",
        )
        for number, name in enumerate(names, 1)
    ]
    dataset.ROIContourSequence = [
        _create_item(
            ReferencedROINumber=number, ROIDisplayColor=list(color), **{"ContourSequence": contours} if contours else {}
        )
        for number, (color, contours) in enumerate(zip(get_outline_colors(result.plan), all_contours, strict=True), 1)
    ]
    dataset.RTROIObservationsSequence = [
        _create_item(
            ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType=None, ROIInterpreter=None
        )
        for number in range(1, len(names) + 1)
    ]
    with open_atomic(case_directory / f"{result.name}_rtstruct.dcm", durable=False) as file:
        dataset.save_as(file, enforce_file_format=True)
