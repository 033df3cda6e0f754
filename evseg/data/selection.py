"""Selects the cases on which a trained bundle may be evaluated or calibrated."""

from __future__ import annotations

import random
from collections.abc import Sequence

from evseg.data.cases import Case, log_skipped_files
from evseg.data.fingerprints import add_fingerprints
from evseg.data.manifest import Manifest, get_known_roles
from evseg.data.model_labels import exclude_model_labeled_cases
from evseg.data.split import MIN_REVIEW_CASES, USED_ROLES, Split, group_cases, pop_groups
from evseg.utils.errors import UserError
from evseg.utils.logging import logger

_PATIENT_ADVICE = "If equal ids denote other people here, give this site's ids a prefix."


def _log_patient_check(cases: Sequence[Case], manifest: Manifest, left_out: Sequence[Case]) -> None:
    if left_out:
        log_skipped_files("cases of patients that the model has used", [case.name for case in left_out])
        logger.warning(_PATIENT_ADVICE)
    if "patients" in manifest and not any(case.patient or case.patient_alias for case in cases):
        logger.warning("These cases have no patient ids, so other images of the model's patients cannot be left out.")


def select_evaluation_cases(cases: Sequence[Case], *, manifest: Manifest) -> Split:
    """Return, as ``test``, the cases whose image and patient the bundle has not used.

    If the layout has a test split, other cases are scored only if they were added to the bundle's training data.
    """
    cases = add_fingerprints(exclude_model_labeled_cases(cases))
    items = list(zip(cases, get_known_roles(cases, manifest), strict=True))
    used_image_count = sum(role.image in USED_ROLES for _, role in items)
    of_used_patients = [case for case, role in items if role.effective in USED_ROLES and role.image not in USED_ROLES]
    unused = [(case, role) for case, role in items if role.effective not in USED_ROLES]
    if not unused:
        patient_note = f" {len(of_used_patients)} are other images of its patients. {_PATIENT_ADVICE}"
        raise UserError(
            "dataset_dir: every case was used to train or calibrate the model. Provide other cases."
            + patient_note * bool(of_used_patients)
        )
    has_test_split = any(case.split == "test" for case in cases)
    is_training_data = any(role.image == "train" for _, role in items)
    # The images that class_counts omitted are unknown to the manifest too, but were not added.
    may_be_truncated = manifest.get("is_truncated", cases[0].class_index is not None)
    selected = [
        case
        for case, role in unused
        if not has_test_split or case.split == "test" or (is_training_data and (role.image or not may_be_truncated))
    ] or [case for case, _ in unused]
    left_out = {
        "used_image": used_image_count,
        "used_patient": len(of_used_patients),
        "outside_test_split": len(unused) - len(selected),
    }
    logger.info(
        "Scoring %d of %d cases. Left out: %d that the model has used, %d of its patients, %d outside the test split.",
        len(selected),
        len(cases),
        *left_out.values(),
    )
    _log_patient_check(cases, manifest, of_used_patients)
    return Split(test=selected, left_out=left_out)


def select_calibration_cases(
    cases: Sequence[Case],
    *,
    manifest: Manifest,
    seed: int = 0,
    review: float = 0.5,
    min_review_cases: int = MIN_REVIEW_CASES,
) -> Split:
    """Keep the roles of known cases, and divide new cases outside a test split between review and validation.

    Other images of the patients that the bundle was trained on are left out.

    Args:
        cases: all labelled cases.
        manifest: the bundle's manifest.
        seed: seed of the draw.
        review: fraction of the new cases that set the review threshold.
        min_review_cases: fewer review cases become validation cases, and the review threshold is an estimate.
    """
    cases = add_fingerprints(exclude_model_labeled_cases(cases))
    split = Split()
    new_cases = []
    left_out = []
    for case, role in zip(cases, get_known_roles(cases, manifest), strict=True):
        if role.effective == "train" and role.image != "train":
            left_out.append(case)
        elif role.effective is not None:
            split[role.effective].append(case)
        elif case.split != "test":
            new_cases.append(case)
    _log_patient_check(cases, manifest, left_out)
    groups = group_cases(new_cases, by_patient=True)
    random.Random(seed).shuffle(groups)
    review_cases = pop_groups(list(groups), int(review * len(new_cases)), min_remaining=1)
    if len(split.review) + len(review_cases) >= min_review_cases:
        split.review += review_cases
    review_names = {case.name for case in split.review}
    shuffled_cases = [case for group in groups for case in group]
    split.validation += [case for case in shuffled_cases if case.name not in review_names] if review else new_cases
    if not split.validation or len(split.get_cases()) < 2:
        raise UserError(
            "dataset_dir: calibration requires at least 2 cases outside the training and test splits."
            + f" {len(left_out)} cases are of patients that the model was trained on." * bool(left_out)
        )
    return split
