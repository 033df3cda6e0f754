import pytest

from evseg.data.cases import Case
from evseg.data.folds import assign_folds
from evseg.data.manifest import create_manifest
from evseg.data.split import Split
from evseg.utils.errors import UserError


def create_cases(case_count, cases_per_patient=1):
    return [
        Case(f"c{index}", (), fingerprint=f"c{index}", patient=f"p{index // cases_per_patient}")
        for index in range(case_count)
    ]


def test_folds_partition_the_patients_evenly():
    cases = create_cases(30, cases_per_patient=3)
    folds = assign_folds(Split(train=cases), 5, seed=0)
    assert sorted(case.name for fold in folds for case in fold) == sorted(case.name for case in cases)
    assert [len({case.patient for case in fold}) for fold in folds] == [2] * 5


def test_folds_depend_on_the_seed_and_not_on_the_order_of_the_cases():
    cases = create_cases(20)
    folds = assign_folds(Split(train=cases), 4, seed=0)
    assert assign_folds(Split(train=cases[::-1]), 4, seed=0) == folds
    assert assign_folds(Split(train=cases), 4, seed=1) != folds


def test_training_cases_of_the_parent_bundle_are_never_held_out():
    cases = create_cases(10)
    folds = assign_folds(Split(train=cases), 2, 0, create_manifest(Split(train=cases[:6])))
    assert {case.name for fold in folds for case in fold} == {"c6", "c7", "c8", "c9"}


def test_more_folds_than_patients_are_refused():
    with pytest.raises(UserError, match=r"folds=3 .* but 2 can be held out"):
        assign_folds(Split(train=create_cases(10, cases_per_patient=5)), 3, seed=0)
