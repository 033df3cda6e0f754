import pytest

from evseg.data.layouts import find_labeled_cases
from evseg.utils.errors import UserError


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_directory_layout_reports_unmatched_files(tmp_path):
    create_files(tmp_path / "val", "images/a.png", "masks/a_mask.png", "images/b.png", "masks/c.png")
    matched, without_mask, without_image = find_labeled_cases(tmp_path)
    assert (matched.label.name, matched.split, matched.problem) == ("a_mask.png", "validation", None)
    assert "b.png: has no mask" in without_mask.problem
    assert "c.png: has no image" in without_image.problem


def test_nnunet_layout_groups_channels_and_skips_unlabeled_test_images(tmp_path):
    create_files(tmp_path, "imagesTr/a_0000.nii.gz", "imagesTr/a_0001.nii.gz", "labelsTr/a.nii.gz", "imagesTs/b.nii.gz")
    (case,) = find_labeled_cases(tmp_path)
    assert (case.name, case.split, case.problem) == ("a", "train", None)
    assert [path.name for path in case.images] == ["a_0000.nii.gz", "a_0001.nii.gz"]


def test_glas_layout_reads_patients_and_subsets(tmp_path):
    create_files(tmp_path, "train_1.bmp", "train_1_anno.bmp", "testB_1.bmp", "testB_1_anno.bmp")
    (tmp_path / "Grade.csv").write_text("name,patient ID, grade (GlaS)\ntrain_1,4, benign\ntestB_1,9, malignant\n")
    actual = [(case.name, case.split, case.patient, case.subsets) for case in find_labeled_cases(tmp_path)]
    assert actual == [("testB_1", "test", "9", ("testB", "malignant")), ("train_1", "train", "4", ("benign",))]


def test_table_layout_accepts_windows_exports(tmp_path):
    create_files(tmp_path, "images/a.png", "labels/a.png")
    lines = ["Image;Label;Patient;Split", "images\\a.png;labels/a.png;P5;Test", "images/a.png;b.png;P6;other"]
    (tmp_path / "cases.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    valid, invalid = find_labeled_cases(tmp_path)
    assert (valid.images, valid.patient, valid.split, valid.problem) == (
        (tmp_path / "images/a.png",),
        "p5",
        "test",
        None,
    )
    for message in ("line 3", "label 'b.png' is not a file", "split 'other'", "duplicates line 2"):
        assert message in invalid.problem


def test_patient_ids_are_normalized(tmp_path):
    patient_ids = ("7", "007", "7.0", "\uff17", "#REF!")
    create_files(tmp_path, "mask.png", *(f"{index}.png" for index in range(5)))
    lines = [f"{index}.png,mask.png,{patient_id}" for index, patient_id in enumerate(patient_ids)]
    (tmp_path / "cases.csv").write_text("\n".join(["image,label,patient", *lines]), encoding="utf-8")
    *valid, invalid = find_labeled_cases(tmp_path)
    assert {case.patient for case in valid} == {"7"}
    assert "line 6: patient '#REF!' is a missing value" in invalid.problem


def test_empty_directory_and_empty_table_are_rejected(tmp_path):
    with pytest.raises(UserError, match="no labeled images"):
        find_labeled_cases(tmp_path)
    (tmp_path / "cases.csv").write_text("image,label,patient")
    with pytest.raises(UserError, match="lists no cases"):
        find_labeled_cases(tmp_path)
