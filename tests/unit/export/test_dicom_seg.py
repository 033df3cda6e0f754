import numpy as np
import pydicom
import pytest
from dicom_files import (
    decode_seg,
    get_positions,
    get_tilted_orientation,
    read_valid_seg,
    write_enhanced,
    write_instance,
    write_series,
)
from pydicom import uid

from evseg.export.dicom_seg import write_dicom_seg
from evseg.io.reader import read_scan
from evseg.io.scan import resolve_undeclared_axis

SEGMENTS = np.random.default_rng(0).integers(0, 3, (4, 5, 7)).astype(np.int16)


@pytest.fixture
def export(create_result, plan, tmp_path):
    """Return a function that exports a scan whose pixels are its segment numbers, and returns the valid SEG."""

    def export_scan(scan, class_names=("bright", "dark")):
        seg_plan = plan.model_copy(update={"class_names": ["background", *class_names], "class_values": [0, 3, 7]})
        seg = np.array([0, 3, 7], np.uint8)[scan.pixels[0].round().astype(int)]
        write_dicom_seg(create_result(seg, scan=scan, plan=seg_plan), tmp_path / "out")
        assert not read_valid_seg(tmp_path / "out/x_review.dcm").pixel_array.any()
        return read_valid_seg(tmp_path / "out/x_seg.dcm")

    return export_scan


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"SliceThickness": None},
        {"SliceThickness": "", "SpacingBetweenSlices": -2},
        {"SpacingBetweenSlices": 5},
        {"PatientSex": "U", "PatientBirthDate": "00000000", "StudyDate": "2020.01.02", "StudyTime": "12:30:00"},
        {"PatientAge": "45", "AccessionNumber": "A" * 20, "FrameOfReferenceUID": None, "LossyImageCompression": "01"},
        {"ImageOrientationPatient": get_tilted_orientation(20)},
        {"ImageOrientationPatient": lambda index: [1, 1e-8 * index, 0, 0, 1, 0]},
        {"positions": get_positions([0, 2, 3, 9])},
    ],
)
def test_frames_reference_their_source_slices(attributes, export, tmp_path):
    attributes = {"positions": get_positions([0, 2, 4, 6])} | attributes
    paths = write_series(tmp_path, SEGMENTS, **attributes)
    scan = read_scan(paths)
    segmentation = export(scan)
    sources = {dataset.SOPInstanceUID: dataset for dataset in map(pydicom.dcmread, paths)}
    planes = decode_seg(segmentation)
    np.testing.assert_array_equal([planes[source_uid, None] for source_uid in sources], SEGMENTS)
    for groups in segmentation.PerFrameFunctionalGroupsSequence:
        source = sources[groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID]
        assert groups.PlanePositionSequence[0].ImagePositionPatient == source.ImagePositionPatient
    (series,) = segmentation.ReferencedSeriesSequence
    assert {item.ReferencedSOPInstanceUID for item in series.ReferencedInstanceSequence} == set(sources)
    assert (series.SeriesInstanceUID, segmentation.StudyInstanceUID) == (
        source.SeriesInstanceUID,
        source.StudyInstanceUID,
    )
    measures = segmentation.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    assert measures.get("SpacingBetweenSlices") == (None if scan.note else pytest.approx(scan.spacing[0]))


def test_text_is_stored_as_unicode(export, tmp_path):
    paths = write_series(tmp_path, SEGMENTS, SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Jörg")
    segmentation = export(read_scan(paths), ["Läsion", "肝\\" + "ä" * 70])
    assert [segment.SegmentLabel for segment in segmentation.SegmentSequence] == ["Läsion", "肝 " + "ä" * 30]
    assert segmentation.PatientName == "Müller^Jörg"


def test_patient_name_reaches_no_warning(export, tmp_path, recwarn):
    assert export(read_scan(write_series(tmp_path, SEGMENTS, PatientName="Secret"))).PatientName == "Secret"
    assert [str(warning) for warning in recwarn if "Secret" in str(warning.message)] == []


def test_frames_reference_the_frame_numbers_of_an_enhanced_source(export, tmp_path):
    path = write_enhanced(tmp_path / "a.dcm", SEGMENTS, get_positions([2, 0, 3, 1]), SOPInstanceUID="1.2.3")
    planes = decode_seg(export(read_scan([path])))
    np.testing.assert_array_equal([planes["1.2.3", number] for number in range(1, 5)], SEGMENTS)


@pytest.mark.parametrize(
    "attributes",
    [
        {"SOPClassUID": uid.DigitalXRayImageStorageForPresentation, "Modality": "DX", "ImagerPixelSpacing": [1, 1]},
        {"SOPClassUID": uid.UltrasoundImageStorage, "Modality": "US"},
        {"ImagePositionPatient": [0, 0, 0], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "PixelSpacing": [1, 1]},
    ],
)
def test_2d_image_gets_a_seg(attributes, export, tmp_path):
    path = write_instance(tmp_path / "a.dcm", SEGMENTS[0], SOPInstanceUID="1.2.3", **attributes)
    planes = decode_seg(export(resolve_undeclared_axis(read_scan([path]), 2)))
    np.testing.assert_array_equal(planes["1.2.3", None], SEGMENTS[0])


def test_non_dicom_input_is_skipped(create_result, tmp_path):
    write_dicom_seg(create_result(np.ones((2, 2), np.uint8)), tmp_path)
    assert not list(tmp_path.iterdir())
