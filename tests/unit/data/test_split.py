from collections import Counter
from dataclasses import replace

import pytest

from evseg.data import select_calibration_cases, select_evaluation_cases
from evseg.data.cases import Case
from evseg.data.manifest import ROLES, create_manifest
from evseg.data.split import Split, restore_split, split_cases
from evseg.utils.errors import UserError


def create_cases(case_count, prefix="c", **fields):
    """The fingerprints are precomputed, so that no file is read."""
    return [Case(f"{prefix}{index}", (), fingerprint=f"{prefix}{index}", **fields) for index in range(case_count)]


def get_names(cases):
    return {case.name for case in cases}


def count_cases(split):
    return [len(split[role]) for role in ROLES]


@pytest.mark.parametrize(
    ("case_count", "expected_counts"),
    [(4, [2, 1, 0, 1]), (20, [13, 4, 0, 3]), (40, [26, 8, 0, 6]), (60, [36, 6, 9, 9]), (500, [365, 20, 40, 75])],
)
def test_roles_partition_the_cases(case_count, expected_counts):
    cases = create_cases(case_count)
    split = split_cases(cases)
    assert count_cases(split) == expected_counts
    assert get_names(split.get_cases(ROLES)) == get_names(cases)


def test_seed_determines_the_split():
    cases = create_cases(40)
    assert split_cases(cases, seed=1) == split_cases(cases, seed=1) != split_cases(cases, seed=2)


@pytest.mark.parametrize("seed", range(5))
def test_patients_stay_in_one_role_and_declared_test_split_is_kept(seed):
    cases = [
        replace(case, patient=f"p{index // 2}", split="test" if index > 9 else None)
        for index, case in enumerate(create_cases(12))
    ]
    split = split_cases(cases, seed=seed)
    patients_by_role = [{case.patient for case in split[role]} for role in ROLES]
    assert sum(map(len, patients_by_role)) == 6
    assert patients_by_role[-1] == {"p5"}


def test_patient_in_two_declared_splits_requires_resplit():
    cases = [replace(case, patient=case.name) for case in create_cases(8, split="train")]
    cases += create_cases(1, "t", patient="c0", split="test")
    with pytest.raises(UserError, match=r"c0, t0: .* --split::resplit true"):
        split_cases(cases)
    split = split_cases(cases, resplit=True)
    assert any({"c0", "t0"} <= get_names(split[role]) for role in ROLES)
    assert get_names(split_cases(cases, by_patient=False).test) == {"t0"}


def test_training_copy_of_test_image_is_rejected_or_dropped():
    cases = [*create_cases(8, split="train"), Case("copy", (), fingerprint="c0", split="test")]
    with pytest.raises(UserError, match="c0, copy"):
        split_cases(cases)
    assert get_names(split_cases(cases, drop_duplicates=True).get_cases(ROLES)) == get_names(cases) - {"c0"}


@pytest.mark.parametrize(
    ("cases", "options", "message"),
    [
        (create_cases(2), {}, "too few"),
        (create_cases(8, patient="p0"), {}, "too few patients"),
        (create_cases(8), {"resplit": True}, "a patient for every case"),
        (create_cases(8, class_index=0), {"class_counts": [4, 4]}, "one count for each class"),
    ],
)
def test_impossible_split_is_rejected(cases, options, message):
    with pytest.raises(UserError, match=message):
        split_cases(cases, **options)


def test_long_tail_counts_include_the_validation_cases():
    class_counts = [6, 5, 3, 2]
    cases = []
    for class_index in range(4):
        cases += create_cases(6, f"train{class_index}_", class_index=class_index, split="train")
        cases += create_cases(2, f"test{class_index}_", class_index=class_index, split="test")
    split = split_cases(cases, review=0, class_counts=class_counts)
    assert Counter(case.class_index for case in split.train + split.validation) == dict(enumerate(class_counts))
    assert Counter(case.class_index for case in split.validation) == dict.fromkeys(range(4), 1)
    assert Counter(case.class_index for case in split.test) == dict.fromkeys(range(4), 2)


def test_cases_keep_their_role_in_the_parent_manifest():
    parent = split_cases(create_cases(40))
    split = split_cases(create_cases(45), seed=3, parent_manifest=create_manifest(parent))
    assert all(get_names(parent[role]) <= get_names(split[role]) for role in ROLES)
    assert len(split.train) == len(parent.train) + 5


def test_split_is_restored_only_for_unchanged_cases():
    cases = create_cases(10)
    split = split_cases(cases)
    manifest = create_manifest(split)
    assert restore_split(cases[::-1], manifest) == split
    assert restore_split(cases[1:], manifest) is None
    assert restore_split(create_cases(11), manifest) is None
    assert restore_split([replace(cases[0], fingerprint="edited"), *cases[1:]], manifest) is None
    assert restore_split([replace(case, class_index=1) for case in cases], manifest) is None


def test_evaluation_excludes_used_cases_under_any_name():
    cases = create_cases(10)
    split = split_cases(cases)
    manifest = create_manifest(split)
    renamed = [replace(case, name=f"renamed_{case.name}") for case in cases]
    selected = select_evaluation_cases(renamed, manifest=manifest).test
    assert {case.fingerprint for case in selected} == get_names(split.test)
    with pytest.raises(UserError, match="every case was used"):
        select_evaluation_cases(split.train, manifest=manifest)


def test_evaluation_of_new_dataset_uses_its_test_split():
    test_cases = create_cases(2, "t", split="test")
    cases = create_cases(3, split="train") + test_cases
    assert select_evaluation_cases(cases, manifest=create_manifest(Split())).test == test_cases


@pytest.mark.parametrize(("new_case_count", "expected_counts"), [(18, [3, 9, 9, 0]), (12, [3, 12, 0, 0])])
def test_calibration_divides_new_cases_outside_the_test_split(new_case_count, expected_counts):
    training_cases = create_cases(3)
    cases = training_cases + create_cases(new_case_count, "new") + create_cases(2, "t", split="test")
    split = select_calibration_cases(cases, manifest=create_manifest(Split(train=training_cases)))
    assert count_cases(split) == expected_counts
    assert split.train == training_cases


def test_exchange_for_a_rare_class_does_not_hold_out_the_patient_of_a_model_labeled_case():
    cases = [replace(case, patient=case.name) for case in create_cases(8)]
    cases[0] = replace(cases[0], class_names=("rare",))
    accepted_cases = create_cases(8, "accepted", is_model_labeled=True)
    cases += [replace(case, patient=f"c{index}") for index, case in enumerate(accepted_cases)]
    for seed in range(20):
        split = split_cases(cases, seed=seed, validation=0.25, test=0.25)
        assert "c0" in get_names(split.train)
        assert {case.patient for case in split.train}.isdisjoint(case.patient for case in split.get_cases(ROLES[1:]))
