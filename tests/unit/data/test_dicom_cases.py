import nibabel
import numpy as np
import pytest
import SimpleITK
from dicom_files import get_positions, get_tilted_orientation, write_enhanced, write_instance, write_series
from helpers import write_volume
from PIL import Image

from evseg.data.cases import read_labeled_case
from evseg.data.image_sets import read_resized_image
from evseg.data.layouts import find_labeled_cases
from evseg.data.manifest import create_manifest, get_known_roles
from evseg.data.normalization import plan_normalization
from evseg.data.split import Split
from evseg.data.statistics import CaseStatistics
from evseg.utils.errors import UserError

SLICES = np.random.default_rng(0).integers(0, 2, (5, 5, 5)).astype(np.int16)
"""Each image is its own mask. The cube has the same shape in every axis order."""


def write_mask(path, origin=(2, 3, 0)):
    """Write ``SLICES`` with its rows reversed, as dcm2niix does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    affine = nibabel.affines.from_matvec(np.diag([-1.0, 1, 1]), np.subtract(origin, (0, 4, 0)))
    nibabel.Nifti1Image(SLICES.T[:, ::-1], affine).to_filename(path)


def assert_masks_match(cases):
    for case in cases:
        scan, mask = read_labeled_case(case)
        np.testing.assert_array_equal(mask.pixels, scan.pixels)


def test_series_directories_and_enhanced_files_pair_with_volumes(tmp_path):
    write_series(tmp_path / "images/1.2.3", SLICES, PatientID="A")
    write_series(tmp_path / "images/nested/study/series", SLICES, PatientID="A")
    write_series(tmp_path / "images/nested/study/scout", SLICES[:1], ImageType=["A", "LOCALIZER"], PatientID="A")
    write_enhanced(tmp_path / "images/file.dcm", SLICES, get_positions(range(5)), PatientID="B")
    write_enhanced(tmp_path / "images/enhanced/IM1", SLICES, get_positions(range(5)), PatientID="C")
    names = ["1.2.3", "enhanced", "file", "nested"]
    for name in names:
        write_mask(tmp_path / f"labels/{name}.nii.gz")
    cases = sorted(find_labeled_cases(tmp_path), key=lambda case: case.name)
    assert [case.name for case in cases] == names
    assert_masks_match(cases)
    patients = [case.patient for case in cases]
    assert [patients.index(patient) for patient in patients] == [0, 1, 2, 0]
    assert not any(case.patient for case in find_labeled_cases(tmp_path, patient_column="none"))


def test_table_and_patterns_name_series_directories(tmp_path):
    write_series(tmp_path / "a/ct", SLICES)
    write_mask(tmp_path / "a/liver.nii.gz")
    (tmp_path / "cases.csv").write_text("image,label\na/ct,a/liver.nii.gz\n")
    for options in ({}, {"image_pattern": "*/ct", "label_pattern": "*/liver.nii.gz"}):
        (case,) = find_labeled_cases(tmp_path, **options)
        assert_masks_match([case])


def test_radiographs_and_slices_pair_with_2d_masks(tmp_path):
    write_instance(tmp_path / "images/xray.dcm", SLICES[2], Modality="DX")
    write_series(tmp_path / "images", SLICES[:2])
    (tmp_path / "labels").mkdir()
    for name, plane in zip(("IM0", "IM7", "xray"), SLICES, strict=False):
        Image.fromarray(plane.astype(np.uint8)).save(tmp_path / f"labels/{name}.png")
    cases = find_labeled_cases(tmp_path)
    assert [case.name for case in cases] == ["IM0", "IM7", "xray"]
    assert_masks_match(cases)
    assert cases[0].patient == cases[1].patient != cases[2].patient
    assert read_resized_image(cases[0].images[0], 3, (4, 4))[0].shape == (3, 4, 4)


@pytest.mark.parametrize("heights", [[0, 2, 4, 6, 8], [0, 1, 4, 7, 10]])
def test_mask_drawn_in_itk_matches_a_tilted_series(heights, tmp_path):
    orientation = get_tilted_orientation(20)
    paths = write_series(tmp_path / "images/a", SLICES, get_positions(heights), ImageOrientationPatient=orientation)
    (tmp_path / "labels").mkdir()
    SimpleITK.WriteImage(SimpleITK.ReadImage([str(path) for path in paths]), tmp_path / "labels/a.nrrd")
    scan, mask = read_labeled_case(*find_labeled_cases(tmp_path))
    np.testing.assert_array_equal(mask.pixels, scan.pixels.round())


def test_mask_at_another_position_is_rejected(tmp_path):
    write_series(tmp_path / "images/a", SLICES)
    write_mask(tmp_path / "labels/a.nii.gz", origin=(2, 3, 1))
    with pytest.raises(UserError, match="affine differs"):
        read_labeled_case(*find_labeled_cases(tmp_path))


@pytest.mark.parametrize(("modality", "expected"), [("CT", "ct"), ("MR", "mri")])
def test_modality_selects_the_normalization_without_air(modality, expected, tmp_path):
    write_series(tmp_path / "images/a", SLICES, Modality=modality)
    write_mask(tmp_path / "labels/a.nii.gz")
    statistics = [CaseStatistics.from_case(case) for case in find_labeled_cases(tmp_path)]
    decisions = plan_normalization(statistics, [], None, {})
    assert [fields["intensity"] for fields, _ in decisions if "intensity" in fields] == [expected]


def test_follow_up_of_one_patient_is_recognized(tmp_path):
    def find_cases(directory, patient_ids):
        for index, patient_id in enumerate(patient_ids):
            write_series(directory / f"images/{index}", SLICES, PatientID=patient_id)
            write_volume(directory / f"labels/{index}.nii.gz", np.zeros((2, 2, 2), np.uint8), np.eye(4))
        return find_labeled_cases(directory)

    manifest = create_manifest(Split(train=find_cases(tmp_path / "training", "AB")))
    for patient_id, expected in (("A", "train"), ("C", None)):
        assert get_known_roles(find_cases(tmp_path / patient_id, patient_id), manifest)[0].effective == expected
