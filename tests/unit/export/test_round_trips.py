"""An exported mask, read back as a label, is the same mask. Random masks have holes, islands and diagonal contacts."""

import nibabel
import numpy as np
import pydicom
import pytest
import shapely
from dicom_files import (
    SAGITTAL,
    get_positions,
    get_tilted_orientation,
    read_valid_seg,
    write_enhanced,
    write_instance,
    write_series,
)
from helpers import write_image, write_volume
from scipy import ndimage

from evseg.data.cases import Case, read_labeled_case
from evseg.export.dicom_seg import write_dicom_seg
from evseg.export.geojson import write_geojson
from evseg.export.rtstruct import trace_keyhole_rings, write_rtstruct
from evseg.io.geometry import to_canonical
from evseg.io.masks import decode_label
from evseg.io.reader import read_scan
from evseg.io.scan import resolve_undeclared_axis
from evseg.utils.errors import UserError

CLASSES = np.random.default_rng(0).choice(3, (4, 21, 26), p=[0.2, 0.65, 0.15]).astype(np.int16)
CLASS_VALUES = np.array([0, 3, 7], np.uint8)
CLASS_NAMES = ["background", "Läsion", "dark"]


@pytest.fixture
def plan(plan):
    return plan.model_copy(update={"class_names": CLASS_NAMES, "class_values": CLASS_VALUES.tolist()})


@pytest.fixture
def read_classes(plan):
    def read_case(image_paths, label_path):
        scan, mask = read_labeled_case(Case("x", tuple(image_paths), label_path))
        return scan, decode_label(mask, plan.masks, CLASS_NAMES, label_path)[0]

    return read_case


@pytest.fixture
def export_dicom(create_result, plan, tmp_path):
    """Return a function that exports a scan whose pixels are its classes."""

    def export_scan(scan):
        result = create_result(CLASS_VALUES[scan.pixels[0].round().astype(int)], scan=scan, plan=plan)
        write_dicom_seg(result, tmp_path / "out")
        write_rtstruct(result, tmp_path / "out")
        return tmp_path / "out"

    return export_scan


def test_geojson_gives_the_mask_without_review_and_novel_regions(create_result, read_classes, plan, tmp_path):
    assert (ndimage.binary_fill_holes(CLASSES[0] == 1) & (CLASSES[0] == 0)).any()
    novelty = (CLASSES[1] == 2).astype(np.float32)
    write_geojson(create_result(CLASS_VALUES[CLASSES[0]], plan=plan, review=CLASSES[1] > 0, novelty=novelty), tmp_path)
    image_path = write_image(tmp_path / "x.png", CLASSES[0].astype(np.uint8))
    np.testing.assert_array_equal(read_classes([image_path], tmp_path / "x.geojson")[1], CLASSES[0])


@pytest.mark.parametrize(
    "attributes",
    [
        {"PixelSpacing": [0.7, 0.45], "PatientSex": "U", "StudyDate": "2020.01.02"},
        {"ImageOrientationPatient": get_tilted_orientation(20)},
        {"ImageOrientationPatient": SAGITTAL, "positions": [[x, 5, 9] for x in (0, 3, 6, 9)]},
        {"positions": get_positions([0, 2, 3, 9])},
        {"FrameOfReferenceUID": None},
    ],
)
def test_seg_and_rtstruct_give_the_mask(attributes, export_dicom, read_classes, tmp_path):
    paths = write_series(tmp_path / "series", CLASSES, **{"positions": get_positions([0, 2, 4, 6])} | attributes)
    directory = export_dicom(read_scan(paths))
    structure_set = read_valid_seg(directory / "x_rtstruct.dcm", "RTStructureSet")
    assert [roi.ROIName for roi in structure_set.StructureSetROISequence] == CLASS_NAMES[1:]
    assert structure_set.StudyInstanceUID == pydicom.dcmread(paths[0]).StudyInstanceUID
    for name in ("x_seg.dcm", "x_rtstruct.dcm"):
        scan, classes = read_classes(paths, directory / name)
        frame_slices = scan.header.slice_coordinates.round().astype(int)
        np.testing.assert_array_equal(classes[frame_slices], scan.pixels[0, frame_slices].round())
    with pytest.raises(UserError, match="review region"):
        read_classes(paths, directory / "x_review.dcm")


@pytest.mark.parametrize("name", ["x_seg.dcm", "x_rtstruct.dcm"])
def test_dicom_label_fits_other_forms_of_its_image(name, export_dicom, read_classes, tmp_path):
    paths = write_series(tmp_path / "series", CLASSES, PixelSpacing=[0.7, 0.45])
    scan = read_scan(paths)
    label_path = export_dicom(scan) / name
    canonical = nibabel.as_closest_canonical(nibabel.Nifti1Image(scan.pixels[0], scan.affine))
    nifti_path = write_volume(tmp_path / "x.nii", canonical.get_fdata(), canonical.affine)
    np.testing.assert_array_equal(read_classes([nifti_path], label_path)[1], to_canonical(scan.pixels, scan)[0])
    np.testing.assert_array_equal(read_classes(paths[2:3], label_path)[1], CLASSES[2])

    with pytest.raises(UserError, match="no slice of the image"):
        read_classes(paths[:3], label_path)
    with pytest.raises(UserError, match="another series and frame of reference"):
        read_classes(write_series(tmp_path / "other", CLASSES, PixelSpacing=[0.7, 0.45]), label_path)


def test_enhanced_source_and_empty_mask(export_dicom, read_classes, tmp_path):
    for classes in (CLASSES, 0 * CLASSES):
        path = write_enhanced(tmp_path / "a.dcm", classes, get_positions([2, 0, 3, 1]))
        directory = export_dicom(read_scan([path]))
        read_valid_seg(directory / "x_rtstruct.dcm", "RTStructureSet")
        for name in ("x_seg.dcm", "x_rtstruct.dcm"):
            scan, decoded = read_classes([path], directory / name)
            np.testing.assert_array_equal(decoded, scan.pixels[0])


def test_radiograph_has_a_seg_and_no_rtstruct(export_dicom, read_classes, tmp_path):
    path = write_instance(tmp_path / "a.dcm", CLASSES[0], Modality="DX")
    directory = export_dicom(resolve_undeclared_axis(read_scan([path]), 2))
    np.testing.assert_array_equal(read_classes([path], directory / "x_seg.dcm")[1], CLASSES[0])
    assert not (directory / "x_rtstruct.dcm").exists()


@pytest.mark.parametrize("density", [0.5, 0.7, 0.9])
def test_keyhole_contours_need_no_rule_for_holes(density):
    """Their union is the mask, so every planning system reads them alike."""
    mask = np.random.default_rng(1).random((30, 30)) < density
    polygons = [shapely.Polygon(ring) for ring in trace_keyhole_rings(mask)]
    assert shapely.is_valid(polygons).all()
    np.testing.assert_array_equal(
        sum(shapely.contains_xy(polygon, *np.indices(mask.shape)) for polygon in polygons), mask
    )
