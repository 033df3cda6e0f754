"""DICOM SEG output for a case that was read from DICOM."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evseg import __version__
from evseg.export.result import CaseResult
from evseg.io.dicom import Frame, read_dataset
from evseg.io.dicom_scan import DicomSource, select_frames
from evseg.io.masks import to_class_indices
from evseg.io.scan import Scan
from evseg.utils.files import open_atomic

_NAME_KEYWORDS = ("PatientName", "ReferringPhysicianName")
"""They are set last, because highdicom prints a name of one component in a warning."""
_REQUIRED_KEYWORDS = (
    *("PatientID", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
)
"""The standard lets these attributes be empty but not absent. Anonymizers often remove them."""
_OPTIONAL_KEYWORDS = ("IssuerOfPatientID", "StudyDescription", "PatientAge", "PatientSize", "PatientWeight")
_VALID_SEXES = ("M", "F", "O")
_MAX_TEXT_BYTES = {"LO": 64, "PN": 64, "SH": 16}
UTF8_CHARACTER_SET = "ISO_IR 192"
_FIRST_SERIES_NUMBER = 900


def clean_text(text: str, value_representation: str) -> str:
    """A backslash separates values, and control characters are invalid."""
    encoded = re.sub(r"[\\\x00-\x1f\x7f]", " ", text).encode(errors="replace")
    return encoded[: _MAX_TEXT_BYTES[value_representation]].decode(errors="ignore")


def _get_valid_value(source: Any, keyword: str) -> str | None:
    """Return the attribute of ``source`` if it can be made valid, so that its errors do not invalidate the SEG."""
    from pydicom import config, datadict, valuerep

    value_representation = datadict.dictionary_VR(keyword)
    text = str(source.get(keyword) or "")
    if keyword == "PatientSex":
        return text.upper() if text.upper() in _VALID_SEXES else None
    if value_representation == "PN":
        return "=".join(clean_text(group, "PN") for group in text.split("=")[:3])
    if value_representation in _MAX_TEXT_BYTES:
        return clean_text(text, value_representation)
    try:
        if value_representation == "DA":
            text = valuerep.DA(re.sub(r"[.-]", "", text)).strftime("%Y%m%d") if text else ""
        text = text.replace(":", "")
        valuerep.validate_value(value_representation, text, config.RAISE)
    except ValueError:
        return None
    return text or None


def copy_study_attributes(source: Any) -> dict[str, Any]:
    """Return the valid patient and study attributes of an object that joins the study of ``source``."""
    from pydicom.uid import generate_uid

    attributes = {keyword: _get_valid_value(source, keyword) for keyword in (*_NAME_KEYWORDS, *_REQUIRED_KEYWORDS)}
    attributes |= {keyword: value for keyword in _OPTIONAL_KEYWORDS if (value := _get_valid_value(source, keyword))}
    return attributes | {"StudyInstanceUID": source.get("StudyInstanceUID") or generate_uid()}


def create_reference(frame: Frame) -> Any:
    """Return a sequence item that refers to the frame's instance."""
    import pydicom

    reference = pydicom.Dataset()
    reference.ReferencedSOPClassUID = frame.class_uid
    reference.ReferencedSOPInstanceUID = frame.instance_uid
    return reference


def _format_decimals(values: Any) -> list[str]:
    from pydicom.valuerep import format_number_as_ds

    return [format_number_as_ds(float(value)) for value in np.ravel(values)]


def _create_source_images(scan: Scan, source: Any) -> list[Any]:
    """Return a minimal, valid single-frame dataset for each source frame, whose SOPInstanceUID ends with its index.

    highdicom rejects or copies the irregularities of real headers, and accepts only one multi-frame source.
    """
    import pydicom
    from pydicom.uid import CTImageStorage, SecondaryCaptureImageStorage, generate_uid

    frames = scan.header.frames
    first = frames[0]
    attributes: dict[str, Any] = {
        **copy_study_attributes(source),
        **dict.fromkeys(_NAME_KEYWORDS),
        "SpecificCharacterSet": UTF8_CHARACTER_SET,
        "SOPClassUID": SecondaryCaptureImageStorage if first.position is None else CTImageStorage,
        "Modality": first.modality or "OT",
        "SeriesInstanceUID": first.series_uid or generate_uid(),
        "LossyImageCompression": "01" if source.get("LossyImageCompression") == "01" else "00",
        "Rows": first.shape[0],
        "Columns": first.shape[1],
    }
    if first.spacing:
        attributes["PixelSpacing"] = _format_decimals(first.spacing)
    if first.orientation is not None:
        slice_spacing = scan.spacing[0] if scan.affine is not None and scan.spacing else 1
        attributes["FrameOfReferenceUID"] = source.get("FrameOfReferenceUID") or generate_uid()
        attributes["PositionReferenceIndicator"] = None
        attributes["ImageOrientationPatient"] = _format_decimals(first.orientation[::-1])
        attributes["SliceThickness"] = _format_decimals(first.thickness or slice_spacing)[0]
        if len(frames) > 1 and not scan.note:
            attributes["SpacingBetweenSlices"] = _format_decimals(slice_spacing)[0]
    images = []
    for index, frame in enumerate(frames):
        image: Any = pydicom.Dataset()
        image.update(attributes | {"SOPInstanceUID": f"2.25.{index}"})
        if frame.position is not None:
            image.ImagePositionPatient = _format_decimals(frame.position)
        images.append(image)
    return images


def _set_source_references(segmentation: Any, frames: Sequence[Frame]) -> None:
    """Replace the references to the datasets of :func:`_create_source_images` with those to the real instances."""
    all_groups = segmentation.PerFrameFunctionalGroupsSequence
    references = [groups.DerivationImageSequence[0].SourceImageSequence[0] for groups in all_groups]
    # Segments share their references, so all of them are read before any is replaced.
    source_frames = [frames[int(reference.ReferencedSOPInstanceUID.rpartition(".")[2])] for reference in references]
    for reference, frame in zip(references, source_frames, strict=True):
        reference.update(create_reference(frame))
        if frame.is_multiframe:
            reference.ReferencedFrameNumber = frame.index + 1
    instances = {frame.instance_uid: frame for frame in frames}.values()
    segmentation.SourceImageSequence = [create_reference(frame) for frame in instances]
    segmentation.ReferencedSeriesSequence[0].ReferencedInstanceSequence = list(segmentation.SourceImageSequence)


def _create_segmentation(
    source_images: Sequence[Any], pixels: NDArray[Any], labels: Sequence[str], layer_name: str, series_number: int
) -> Any:
    import highdicom
    from pydicom.sr.coding import Code

    tissue = Code("85756007", "SCT", "Tissue")
    algorithm_family = Code("123110", "DCM", "Artificial Intelligence")
    algorithm = highdicom.AlgorithmIdentificationSequence("evseg", algorithm_family, __version__)
    descriptions = [
        highdicom.seg.SegmentDescription(number, clean_text(label, "LO"), tissue, tissue, "AUTOMATIC", algorithm)
        for number, label in enumerate(labels, 1)
    ]
    return highdicom.seg.Segmentation(
        source_images=source_images,
        pixel_array=pixels,
        segmentation_type="BINARY",
        segment_descriptions=descriptions,
        series_instance_uid=highdicom.UID(),
        series_number=series_number,
        sop_instance_uid=highdicom.UID(),
        instance_number=1,
        manufacturer="evseg",
        manufacturer_model_name="evseg",
        software_versions=__version__,
        device_serial_number="none",
        series_description=f"evseg {layer_name}, for research use",
        omit_empty_frames=bool(pixels.any()),
    )


def write_dicom_seg(result: CaseResult, case_directory: Path) -> None:
    """Write ``_seg.dcm`` and ``_review.dcm``. They belong to the source's study, so they contain its patient data.

    Their frames are the source's frames, also if the series was resampled.
    """
    source = result.scan.header
    if not isinstance(source, DicomSource):
        return
    header = read_dataset(source.frames[0].path)
    source_images = _create_source_images(result.scan, header)
    class_indices = to_class_indices(result.maps.seg, result.plan.class_values).astype(np.uint16)
    layers: dict[str, tuple[NDArray[Any], list[str]]] = {
        "seg": (class_indices, result.plan.class_names[1:]),
        "review": (result.maps.review.astype(np.uint8), ["review"]),
    }
    for series_number, (layer_name, (layer, labels)) in enumerate(layers.items(), _FIRST_SERIES_NUMBER):
        pixels = select_frames(layer, result.scan)
        segmentation = _create_segmentation(source_images, pixels, labels, layer_name, series_number)
        _set_source_references(segmentation, source.frames)
        for keyword in _NAME_KEYWORDS:  # new elements, since the existing ones are shared with source_images
            segmentation.add_new(keyword, "PN", _get_valid_value(header, keyword))
        if source.frames[0].position is None:
            segmentation.PatientOrientation = None  # required without ImageOrientationPatient
        with open_atomic(case_directory / f"{result.name}_{layer_name}.dcm", durable=False) as file:
            segmentation.save_as(file)
