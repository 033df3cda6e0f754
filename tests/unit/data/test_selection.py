"""No case is scored or calibrated on by a model that was trained on its image or patient."""

import json
from dataclasses import replace

import nibabel
import numpy as np
import pytest
from helpers import generate_blobs, read_image, write_image, write_image_dataset, write_volume

from evseg.data import (
    add_class_names,
    compute_case_statistics,
    find_labeled_cases,
    list_image_cases,
    load_split_manifest,
    read_class_directories,
    select_calibration_cases,
    select_evaluation_cases,
    split_cases,
)
from evseg.data.cases import Case
from evseg.data.fingerprints import add_fingerprints
from evseg.data.manifest import ROLES, create_manifest
from evseg.data.split import restore_split
from evseg.utils.errors import UserError
from evseg.utils.resources import SHIPPED_MODEL


def create_cases(prefix, count, has_patients=True, **attributes):
    return [
        Case(
            f"{prefix}{i}",
            (),
            patient=f"person {i}" if has_patients else None,
            fingerprint=f"{prefix}{i}",
            **attributes,
        )
        for i in range(count)
    ]


def get_patients(cases):
    return {case.patient for case in cases}


def get_names(cases):
    return {case.name for case in cases}


@pytest.fixture
def first_visit():
    return split_cases(create_cases("first", 40))


def test_later_visits_of_used_patients_are_left_out_and_counted(first_visit, caplog):
    selection = select_evaluation_cases(create_cases("second", 42), manifest=create_manifest(first_visit))
    assert get_patients(selection.test) == get_patients(first_visit.test) | {"person 40", "person 41"}
    assert selection.left_out == {"used_image": 0, "used_patient": 34, "outside_test_split": 0}
    assert "patients that the model has used (34)" in caplog.text


def test_manifest_has_salted_hashes_and_no_patient_ids(first_visit):
    manifest = create_manifest(first_visit)
    other_manifest = create_manifest(split_cases(create_cases("other", 40)))
    assert "person" not in json.dumps(manifest)
    assert len(manifest["patients"]) == 40
    assert not manifest["patients"].keys() & other_manifest["patients"].keys()


def test_evaluation_of_only_used_patients_is_refused(first_visit):
    cases = [replace(case, fingerprint=f"new {case.name}") for case in first_visit.train]
    with pytest.raises(UserError, match=f"{len(cases)} are other images of its patients"):
        select_evaluation_cases(cases, manifest=create_manifest(first_visit))


def test_calibration_leaves_out_training_patients_and_records_its_own(first_visit):
    manifest = create_manifest(first_visit)
    calibration = select_calibration_cases(create_cases("second", 60), manifest=manifest)
    assert not get_patients(calibration.get_cases()) & get_patients(first_visit.train + first_visit.test)
    assert not get_patients(calibration.review) & get_patients(first_visit.validation + calibration.validation)
    selection = select_evaluation_cases(create_cases("third", 60), manifest=create_manifest(calibration, manifest))
    assert get_patients(selection.test) == get_patients(first_visit.test)


def test_fine_tuning_keeps_each_patients_role(first_visit):
    split = split_cases(create_cases("second", 40), seed=1, parent_manifest=create_manifest(first_visit))
    assert all(get_patients(split[role]) == get_patients(first_visit[role]) for role in ROLES)


def test_patients_that_are_listed_only_after_training_are_left_out():
    split = split_cases(create_cases("c", 20, has_patients=False))
    shared_names = {split.train[0].name, split.test[0].name}
    cases = [replace(case, patient="a" if case.name in shared_names else case.name) for case in split.get_cases(ROLES)]
    manifest = create_manifest(split)
    assert get_names(select_evaluation_cases(cases, manifest=manifest).test) == get_names(split.test[1:])
    assert restore_split(cases, manifest) is None


def test_official_glas_split_is_evaluated_whole():
    manifest = load_split_manifest(SHIPPED_MODEL)
    names = [name for role in ROLES for name in manifest[role]]
    fingerprints = sorted(manifest["fingerprints"], key=lambda key: ROLES.index(manifest["fingerprints"][key]))
    cases = [
        Case(name, (), patient=str(index % 16), split="test" if "test" in name else "train", fingerprint=fingerprint)
        for index, (name, fingerprint) in enumerate(zip(names, fingerprints, strict=True))
    ]
    recalibrated = create_manifest(select_calibration_cases(cases, manifest=manifest), manifest)
    training_cases = [case for case in cases if case.split == "train"]
    retrained = [create_manifest(split_cases(subset, by_patient=None, test=0)) for subset in (cases, training_cases)]
    for candidate in (manifest, recalibrated, *retrained):
        assert get_names(select_evaluation_cases(cases, manifest=candidate).test) == set(manifest["test"])
    assert len(manifest["test"]) == 80


def test_gland_recipe_splits_other_data_by_patient():
    split = split_cases(create_cases("first", 20) + create_cases("second", 20), by_patient=None)
    assert sum(len(get_patients(split[role])) for role in ROLES) == 20


@pytest.mark.parametrize("class_index", [None, 0])
@pytest.mark.parametrize("declared_split", [None, "train"])
def test_cases_added_to_the_training_directory_are_scored(declared_split, class_index):
    attributes = {"has_patients": False, "class_index": class_index}
    cases = create_cases("c", 20, split=declared_split, **attributes)
    cases += create_cases("t", 3, split="test", **attributes) if declared_split else []
    split = split_cases(cases)
    added = create_cases("added", 20, split=declared_split, **attributes)
    selection = select_evaluation_cases(cases + added, manifest=create_manifest(split))
    assert get_names(selection.test) == get_names(split.test + added)


def test_images_that_class_counts_omitted_are_not_scored():
    attributes = {"has_patients": False, "class_index": 0}
    cases = create_cases("c", 20, split="train", **attributes) + create_cases("t", 3, split="test", **attributes)
    selection = select_evaluation_cases(cases, manifest=create_manifest(split_cases(cases, class_counts=[10])))
    assert (len(selection.test), selection.left_out["outside_test_split"]) == (3, 10)


GREY_ENCODINGS = {
    "grey": lambda image: image,
    "rgb": lambda image: np.dstack([image] * 3),
    "rgba": lambda image: np.dstack([image] * 3 + [np.full_like(image, 255)]),
    "16 bits": lambda image: image.astype(np.uint16) * 257,
}


def write_grey_cases(directory, encoding, count=8):
    rng = np.random.default_rng(0)
    images = [GREY_ENCODINGS[encoding](generate_blobs(rng, (12, 16))[0]) for _ in range(count)]
    return [
        Case(f"{directory.name}{i}", (write_image(directory / f"{i}.png", image),)) for i, image in enumerate(images)
    ]


@pytest.mark.parametrize("saved_again", GREY_ENCODINGS)
@pytest.mark.parametrize("trained", GREY_ENCODINGS)
def test_grey_image_is_recognized_in_another_encoding(trained, saved_again, tmp_path):
    manifest = create_manifest(split_cases(write_grey_cases(tmp_path / "a", trained)))
    cases = write_grey_cases(tmp_path / "b", saved_again)
    assert select_evaluation_cases(cases, manifest=manifest).left_out["used_image"] == 7
    if trained != "16 bits":  # format 1 has only `fingerprints`
        format1_manifest = {"fingerprints": manifest["fingerprints"]}
        assert select_evaluation_cases(cases, manifest=format1_manifest).left_out["used_image"] == 7


def test_grey_and_rgb_copies_share_a_role(tmp_path):
    split = split_cases(write_grey_cases(tmp_path / "a", "grey") + write_grey_cases(tmp_path / "b", "rgb"))
    assert sum(len({case.name[1:] for case in split[role]}) for role in ROLES) == 8


def test_reoriented_volume_is_recognized(tmp_path):
    volume = generate_blobs(np.random.default_rng(0), (6, 7, 8))[0]
    path = write_volume(tmp_path / "a.nii", volume, np.diag([-1.0, 1, 1, 1]))
    nibabel.save(nibabel.load(path).as_reoriented(np.array([[1, -1], [2, 1], [0, 1]])), tmp_path / "b.nii")
    first, second = add_fingerprints([Case(name, (tmp_path / f"{name}.nii",)) for name in "ab"])
    assert first.fingerprint != second.fingerprint
    assert set(first.get_fingerprints()) & set(second.get_fingerprints())


def write_class_directories(directory):
    rng = np.random.default_rng(0)
    for index in range(24):
        write_image(directory / "ab"[index % 2] / f"{index}.png", rng.integers(0, 255, (8, 8), np.uint8))
    return directory


def test_image_in_two_class_directories_is_named(tmp_path):
    image = read_image(write_class_directories(tmp_path) / "a/0.png")
    write_image(tmp_path / "a/copy.png", image)
    assert len(read_class_directories(tmp_path)) == 25
    write_image(tmp_path / "b/copy.bmp", np.dstack([image] * 3))
    with pytest.raises(UserError, match=r"b/copy\.bmp: is the same image as .*a/0\.png"):
        read_class_directories(tmp_path)


@pytest.mark.parametrize("role", ["train", "validation", "test"])
def test_moved_image_is_another_dataset(role, tmp_path):
    cases = list_image_cases(read_class_directories(write_class_directories(tmp_path)))
    split = split_cases(cases)
    manifest = create_manifest(split)
    assert restore_split(cases, manifest) is not None
    name = next(f"{case.name}.png" for case in split[role] if case.class_index == 0)
    (tmp_path / "a" / name).rename(tmp_path / "b" / name)
    assert restore_split(list_image_cases(read_class_directories(tmp_path)), manifest) is None


@pytest.mark.parametrize("seed", range(10))
def test_each_class_reaches_training(seed):
    cases = [replace(case, class_names=("common",)) for case in create_cases("c", 20)]
    expected = split_cases(cases, seed=seed)
    rare_classes = {
        case.name: ("common", case.name) for case in (*expected.test, *expected.validation, expected.train[0])
    }
    split = split_cases([replace(c, class_names=rare_classes.get(c.name, c.class_names)) for c in cases], seed=seed)
    assert get_names(split.train) >= rare_classes.keys()
    assert [len(split[role]) for role in ROLES] == [len(expected[role]) for role in ROLES]


def test_class_of_the_declared_test_split_is_named(caplog):
    cases = create_cases("c", 8, False, split="train") + create_cases(
        "t", 1, False, split="test", class_names=("cyst",)
    )
    assert get_names(split_cases(cases).test) == {"t0"}
    assert "'cyst' is in no training case" in caplog.text


def test_class_names_follow_the_mask_encoding(tmp_path):
    write_image_dataset(tmp_path)
    write_image(tmp_path / "labels/c2.png", generate_blobs(np.random.default_rng(0), (32, 40))[1])
    statistics = compute_case_statistics(find_labeled_cases(tmp_path))
    cases = add_class_names(statistics, dataset_dir=tmp_path, mask_kind="classes")
    assert [case.name for case in cases if "class_2" in case.class_names] == ["c2"]
    cases = add_class_names(statistics, dataset_dir=tmp_path, mask_kind="instances")
    assert {case.class_names for case in cases} == {("foreground",)}
