"""Divides the training cases into the folds of a cross-validation."""

from __future__ import annotations

import random
from collections import Counter
from dataclasses import replace

from evseg.data.cases import Case
from evseg.data.manifest import Manifest, get_known_roles
from evseg.data.split import Split, group_cases
from evseg.utils.errors import UserError


def assign_folds(split: Split, fold_count: int, seed: int, parent_manifest: Manifest | None = None) -> list[list[Case]]:
    """Return the held-out cases of each fold. A patient's cases, and copies of an image, share a fold.

    Cases that the ``start_from`` bundle was trained on are in no fold, since no member could predict them out of fold.
    Nor are model-labelled cases, which may neither calibrate nor score.
    """
    known_roles = zip(split.train, get_known_roles(split.train, parent_manifest), strict=True)
    cases = sorted((case for case, role in known_roles if role.effective != "train"), key=lambda case: case.name)
    groups = group_cases(cases, by_patient=split.properties.get("by_patient", True))
    groups = [labeled for group in groups if (labeled := [case for case in group if not case.is_model_labeled])]
    if len(groups) < fold_count:
        raise UserError(
            f"folds={fold_count} requires as many patients or distinct images among the training cases, "
            f"but {len(groups)} can be held out. Use fewer folds."
        )
    random.Random(seed).shuffle(groups)
    class_counts = Counter(name for case in cases for name in case.class_names)

    def get_sort_key(group: list[Case]) -> tuple[int, int]:
        """Groups with a rare class are assigned consecutively, which spreads that class over the folds."""
        counts = [class_counts[name] for case in group for name in case.class_names]
        return min([*counts, fold_count + 1]), -len(group)

    folds: list[list[Case]] = [[] for _ in range(fold_count)]
    for group in sorted(groups, key=get_sort_key):
        min(folds, key=len).extend(group)
    return folds


def hold_out_fold(split: Split, fold: list[Case]) -> Split:
    """Return a member's split, in which the cases of ``fold`` are test cases."""
    patients = {case.patient for case in fold} - {None}
    omitted = [case.name for case in split.train if case.is_model_labeled and case.patient in patients]
    properties = split.properties | ({"omitted": [*split.properties.get("omitted", ()), *omitted]} if omitted else {})
    names = {*omitted, *(case.name for case in fold)}
    train = [case for case in split.train if case.name not in names]
    return replace(split, train=train, test=fold + split.test, properties=properties)
