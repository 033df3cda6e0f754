"""Assigns each labelled case to a model that was not trained on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from evseg.bundle.load import list_member_directories
from evseg.data.cases import Case, log_skipped_files
from evseg.data.fingerprints import add_fingerprints
from evseg.data.manifest import get_known_roles, load_split_manifest
from evseg.data.model_labels import exclude_model_labeled_cases
from evseg.data.split import Split
from evseg.utils.errors import UserError


@dataclass(frozen=True)
class AuditAssignment:
    """
    Attributes:
        bundle_root: the trained bundle.
        split: has the audited cases as ``test``.
        models: by case name, ``bundle_root`` or the directory of one of its members.
    """

    bundle_root: Path
    split: Split
    models: dict[str, Path]


def _create_trained_cases_error(trained_cases: Sequence[Case], case_count: int, has_members: bool) -> UserError:
    if trained_cases[0].class_index is not None:
        advice = "A classifier has no --folds, so audit them with a model that was trained on other images."
    elif has_members:
        advice = "Train with --folds 5 and without --start_from, and audit with that model."
    else:
        advice = "Train with --folds 5, and audit with that model."
    skip_advice = " --skip_trained true audits only the other cases." if len(trained_cases) < case_count else ""
    return UserError(
        f"dataset_dir: the model was trained on {len(trained_cases)} of these {case_count} cases, such as "
        f"{trained_cases[0].name}, and would reproduce their errors. {advice}{skip_advice}"
    )


def assign_audit_models(
    cases: Sequence[Case], *, bundle_root: Path | str, skip_trained: bool = False
) -> AuditAssignment:
    """Prefer a model that was not trained on the case's patient either, and then the bundle's own over a member.

    Args:
        cases: all labelled cases.
        bundle_root: a trained bundle.
        skip_trained: omit the cases that the bundle and all its members were trained on, instead of refusing them.
    """
    root = Path(bundle_root)
    directories = [root, *filter(Path.is_dir, list_member_directories(root))]
    cases = add_fingerprints(exclude_model_labeled_cases(cases))
    roles_by_model = [get_known_roles(cases, load_split_manifest(directory)) for directory in directories]
    models = {}
    for case, *roles in zip(cases, *roles_by_model, strict=True):
        eligible_indices = [index for index, role in enumerate(roles) if role.image != "train"]
        if eligible_indices:
            models[case.name] = directories[min(eligible_indices, key=lambda index: roles[index].effective == "train")]
    trained_cases = [case for case in cases if case.name not in models]
    if trained_cases and not (skip_trained and models):
        raise _create_trained_cases_error(trained_cases, len(cases), len(directories) > 1)
    log_skipped_files("cases that the model was trained on", [case.name for case in trained_cases])
    return AuditAssignment(root, Split(test=[case for case in cases if case.name in models]), models)
