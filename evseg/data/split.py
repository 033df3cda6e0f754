"""Assigns cases to the roles train, validation, review and test, for segmentation and classification."""

from __future__ import annotations

import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from scipy.cluster.hierarchy import DisjointSet

from evseg.data.cases import Case
from evseg.data.fingerprints import add_fingerprints
from evseg.data.manifest import (
    ROLES,
    Manifest,
    create_manifest,
    get_first_role,
    get_known_roles,
    has_glas_name,
    hash_classes,
    hash_patient,
)
from evseg.data.model_labels import add_model_labeled_cases
from evseg.utils.errors import UserError
from evseg.utils.logging import logger

USED_ROLES = ("train", "validation", "review")
MIN_CASES = 4
MIN_REVIEW_CASES = 9
"""At the default review level of 80%, the theorem needs 4 cases, but then permits no miss, so that the region covers
almost the whole image. With 9, it permits half of the target's misses."""

_MAX_REVIEW_CASES = 40
_PROPERTY_KEYS = ("by_patient", "classes", "is_truncated", "omitted", "model_labeled")
_MAX_OVERSHOOT = 1.3
_MAX_REVIEW_INCREASE = 1.5

Group = list[Case]


@dataclass
class Split:
    """
    Attributes:
        train: fit the weights.
        validation: reward the controller and fit the calibration.
        review: set the review threshold and the size intervals. Novelty thresholds are also fitted to them, which
            only enlarges the review region.
        test: are used for evaluation only.
        properties: of the draw, for the manifest.
        left_out: the number of cases without a role, by reason.
    """

    train: list[Case] = field(default_factory=list)
    validation: list[Case] = field(default_factory=list)
    review: list[Case] = field(default_factory=list)
    test: list[Case] = field(default_factory=list)
    properties: Manifest = field(default_factory=dict)
    left_out: dict[str, int] = field(default_factory=dict)

    def __getitem__(self, role: str) -> list[Case]:
        return getattr(self, role)

    def get_cases(self, roles: Sequence[str] = USED_ROLES) -> list[Case]:
        return [case for role in roles for case in self[role]]


def group_cases(cases: Sequence[Case], by_patient: bool) -> list[Group]:
    """Group copies of one image and, if ``by_patient``, the cases of one patient."""
    components = DisjointSet(range(len(cases)))
    first_indices: dict[tuple[str, str | None], int] = {}
    for index, case in enumerate(cases):
        keys = [("image", case.normalized_fingerprint or case.fingerprint)]
        if by_patient and case.patient is not None:
            keys.append(("patient", case.patient))
        for key in keys:
            if (first_index := first_indices.setdefault(key, index)) != index:
                components.merge(index, first_index)
    groups = defaultdict(list)
    for index, case in enumerate(cases):
        groups[components[index]].append(case)
    return list(groups.values())


def pop_groups(groups: list[Group], case_count: int, min_remaining: int) -> list[Case]:
    """Remove groups with about ``case_count`` cases in total, but keep at least ``min_remaining`` groups."""
    selected: list[Case] = []
    for index in reversed(range(len(groups))):
        if len(selected) >= case_count or len(groups) <= min_remaining:
            break
        if len(selected) + len(groups[index]) <= _MAX_OVERSHOOT * case_count:
            selected += groups.pop(index)
    if case_count and not selected and len(groups) > min_remaining:
        selected = groups.pop(min(range(len(groups)), key=lambda index: len(groups[index])))
    return selected


def check_case_count(cases: Sequence[Case]) -> list[str]:
    """Return a problem if there are too few cases to split."""
    if len(cases) >= MIN_CASES:
        return []
    return [f"dataset_dir: {len(cases)} labelled cases are too few. At least {MIN_CASES} are required."]


def _truncate_classes(cases: Sequence[Case], class_counts: Sequence[int]) -> list[Case]:
    """Keep the first ``class_counts[k]`` training cases of each class k."""
    if len(class_counts) != len({case.class_index for case in cases}):
        raise UserError(f"split::class_counts={class_counts} must list one count for each class.")
    seen: Counter[int] = Counter()
    kept = []
    for case in cases:
        if case.split == "train":
            seen[case.class_index or 0] += 1
            if seen[case.class_index or 0] > class_counts[case.class_index or 0]:
                continue
        kept.append(case)
    return kept


def _assign_fixed_roles(
    cases: Sequence[Case], by_patient: bool, resplit: bool, parent_manifest: Manifest | None
) -> tuple[Split, list[Group]]:
    """Return the cases whose role the parent bundle or the layout determines, and the remaining groups."""
    split = Split()
    unassigned = []
    conflicts = []
    known_roles = zip(cases, get_known_roles(cases, parent_manifest), strict=True) if parent_manifest else ()
    inherited_roles = {case.name: role.effective for case, role in known_roles}
    for group in group_cases(cases, by_patient):
        layout_roles = set() if resplit else {case.split for case in group if case.split}
        if inherited_role := get_first_role(inherited_roles.get(case.name) for case in group):
            split[inherited_role].extend(group)
        elif len(layout_roles) > 1:
            conflicts.append(
                f"{', '.join(case.name for case in group[:4])}: one patient or image is in the splits "
                f"{' and '.join(sorted(layout_roles))}. Move them to one split, or use --split::resplit true."
            )
        elif layout_roles - {"train"}:
            split[layout_roles.pop()].extend(group)
        else:
            unassigned.append(group)
    if conflicts:
        raise UserError(*conflicts)
    return split, unassigned


def _count_classes(cases: Sequence[Case]) -> Counter[str]:
    return Counter(name for case in cases for name in case.class_names)


def _move_classes_to_training(split: Split, drawn_groups: Sequence[Group]) -> None:
    """Exchange drawn groups between roles until each class has a training case, and name those that cannot have one."""
    roles = {case.name: role for role in ROLES for case in split[role]}

    def move_group(group: Group, role: str) -> None:
        source = split[roles[group[0].name]]
        names = {case.name for case in group}
        source[:] = [case for case in source if case.name not in names]
        split[role].extend(group)
        roles.update(dict.fromkeys(names, role))

    def list_missing_classes() -> list[str]:
        return sorted(_count_classes(split.get_cases(ROLES)).keys() - _count_classes(split.train).keys())

    for name in list_missing_classes():
        counts = _count_classes(split.train)
        candidates = [group for group in drawn_groups if name in _count_classes(group)]
        if counts[name] or not candidates:
            continue
        group = min(candidates, key=len)
        role = roles[group[0].name]
        counts += _count_classes(group)
        replacements = [
            other
            for other in drawn_groups
            if roles[other[0].name] == "train"
            and all(counts[key] > count for key, count in _count_classes(other).items())
        ]
        if replacements:
            move_group(min(replacements, key=lambda other: abs(len(other) - len(group))), role)
        if len(split[role]) > len(group):
            move_group(group, "train")
    for name in list_missing_classes():
        case = next(case for case in split.get_cases(ROLES) if name in case.class_names)
        logger.warning(
            "The class %r is in no training case, so the model cannot learn it. It is in the %s case %s.",
            name,
            roles[case.name],
            case.name,
        )


def _count_held_out_cases(case_count: int, fractions: Mapping[str, float], min_review_cases: int) -> dict[str, int]:
    """Review cases that are nearly enough for a guarantee are increased to that minimum."""
    counts = {
        role: max(round(fraction * case_count), int(fraction > 0 and role != "review"))
        for role, fraction in fractions.items()
    }
    if counts.get("review", 0) * _MAX_REVIEW_INCREASE >= min_review_cases:
        counts["review"] = max(counts["review"], min_review_cases)
    return counts


def split_cases(
    cases: Sequence[Case],
    *,
    seed: int = 0,
    validation: float = 0.1,
    review: float = 0.1,
    test: float = 0.15,
    max_validation: int = 20,
    min_review_cases: int = MIN_REVIEW_CASES,
    by_patient: bool | None = True,
    resplit: bool = False,
    drop_duplicates: bool = False,
    class_counts: Sequence[int] | None = None,
    parent_manifest: Manifest | None = None,
) -> Split:
    """Keep the roles that the layout declares, and draw the missing roles from its training cases.

    Cases with a ``class_index`` are stratified: fractions and limits then apply to each class.

    Args:
        cases: all labelled cases.
        seed: seed of the draw.
        validation: fraction of the unassigned cases, up to ``max_validation``.
        review: fraction of the unassigned cases, up to 40.
        test: fraction of the unassigned cases.
        max_validation: limit of the validation cases.
        min_review_cases: fewer review cases become validation cases, and the review threshold is an estimate.
        by_patient: whether a patient's cases stay in one role. None means true, except for the official GlaS split.
        resplit: ignore the layout's roles, for layouts whose splits share patients.
        drop_duplicates: drop training copies of held-out images instead of refusing them.
        class_counts: keep only this many training cases of each class, to create a long tail.
        parent_manifest: manifest of the bundle that training starts from. Its cases keep their roles.
    """
    if problems := check_case_count(cases):
        raise UserError(*problems, *(case.problem for case in cases if case.problem))
    if resplit and any(case.patient is None for case in cases):
        raise UserError("A split by patient requires a patient for every case. Add Grade.csv or a patient column.")
    cases = add_fingerprints(cases)
    if by_patient is None:
        by_patient = not all(map(has_glas_name, [case for case in cases if not case.source] or cases))
    all_cases, cases = cases, [case for case in cases if not case.is_model_labeled]
    properties: Manifest = {"by_patient": by_patient}
    if all_cases[0].class_index is not None:
        properties |= {"classes": hash_classes(cases), "is_truncated": class_counts is not None}
    if drop_duplicates:
        held_out_roles = {case.fingerprint: case.split for case in cases if case.split != "train"}
        cases = [case for case in cases if held_out_roles.get(case.fingerprint, "train") == case.split]
    if class_counts is not None:
        cases = _truncate_classes(cases, class_counts)
    split, unassigned = _assign_fixed_roles(cases, by_patient, resplit, parent_manifest)
    split.properties = properties

    fractions = {"test": test, "validation": validation, "review": review}
    limits = {"test": len(cases), "validation": max_validation, "review": _MAX_REVIEW_CASES}
    missing_roles = [role for role in fractions if not split[role]]
    has_training_cases = bool(split.train)
    strata: dict[int | None, list[Group]] = defaultdict(list)
    for group in unassigned:
        strata[group[0].class_index].append(group)
    generator = random.Random(seed)
    for groups in strata.values():
        generator.shuffle(groups)
        case_count = sum(map(len, groups))
        counts = _count_held_out_cases(case_count, {role: fractions[role] for role in missing_roles}, min_review_cases)
        for role, count in counts.items():
            min_remaining = 0 if has_training_cases else 2 if role == "test" else 1
            split[role].extend(pop_groups(groups, min(count, limits[role]), min_remaining))
        split.train += [case for group in groups for case in group]
    if "review" in missing_roles and len(split.review) < min_review_cases:
        split["validation" if "validation" in missing_roles else "train"].extend(split.review)
        split.review = []
    if len(cases) < len(all_cases):
        add_model_labeled_cases(all_cases, split, parent_manifest)
    if not (split.train and split.validation):
        raise UserError(
            f"dataset_dir: {len(cases)} cases have too few patients or distinct images to hold out a validation split. "
            "At least 3 are required, with 2 outside the test split."
        )
    # A patient who has a model-labelled training case must not be held out in exchange for another.
    fixed_patients = {case.patient for case in split.train if case.is_model_labeled} - {None}
    movable_groups = [group for group in unassigned if fixed_patients.isdisjoint(case.patient for case in group)]
    _move_classes_to_training(split, movable_groups)
    return split


def _has_same_patients(split: Split, manifest: Manifest) -> bool:
    roles = manifest.get("patients", {})
    salt = manifest.get("patient_salt", "")
    return all(
        roles.get(hash_patient(case.patient, salt)) == role for role in ROLES for case in split[role] if case.patient
    )


def restore_split(cases: Sequence[Case], manifest: Manifest) -> Split | None:
    """Return the split that ``manifest`` records, or None if ``cases`` have other images, labels or patients."""
    if any(case.problem for case in cases):
        return None
    cases_by_name = {case.name: case for case in add_fingerprints(cases)}
    split = Split()
    for role in ROLES:
        split[role].extend(cases_by_name[name] for name in manifest[role] if name in cases_by_name)
    split.properties = {key: manifest[key] for key in _PROPERTY_KEYS if key in manifest}
    if "classes" in manifest and manifest["classes"] != hash_classes(list(cases_by_name.values())):
        return None
    if manifest.get("by_patient") and not _has_same_patients(split, manifest):
        return None
    restored = create_manifest(split)
    # A classification split omits duplicates and the images beyond class_counts.
    new_names = cases_by_name.keys() - {case.name for case in split.get_cases(ROLES)} - set(manifest.get("omitted", ()))
    has_new_cases = cases[0].class_index is None and bool(new_names)
    has_missing_cases = "start_from" not in manifest and any(restored[role] != manifest[role] for role in ROLES)
    has_same_images = restored["fingerprints"].items() <= manifest["fingerprints"].items()
    has_same_labels = restored["masks"] == manifest.get("masks", restored["masks"])
    return split if has_same_images and has_same_labels and not (has_new_cases or has_missing_cases) else None
