"""Model-labelled cases have a model's own mask, so they are trained on, but never calibrate or score a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from evseg.data.cases import Case, log_skipped_files
from evseg.data.manifest import ROLES, Manifest, get_known_roles
from evseg.utils.errors import UserError

if TYPE_CHECKING:
    from evseg.data.split import Split


def exclude_model_labeled_cases(cases: Sequence[Case]) -> list[Case]:
    log_skipped_files("model-labelled cases", [case.name for case in cases if case.is_model_labeled])
    if cases and all(case.is_model_labeled for case in cases):
        raise UserError("dataset_dir: every case is model-labelled, and those only train. Provide corrected cases.")
    return [case for case in cases if not case.is_model_labeled]


def add_model_labeled_cases(cases: Sequence[Case], split: Split, parent_manifest: Manifest | None) -> None:
    """Add the model-labelled ones among ``cases`` to the training cases of ``split``, which has all the others.

    Omitted are the images that have another label, and the images and patients that this split or its parent holds out.
    """
    if not split.validation:
        raise UserError(
            "dataset_dir: no case is left for validation, since model-labelled cases only train. Correct more images "
            "that the model has not used, or add labelled data: evseg train DATA --reviewed MAPS."
        )
    held_out_patients = {case.patient for case in split.get_cases(ROLES[1:])} - {None}
    labeled_images = {key for case in split.get_cases(ROLES) for key in case.get_fingerprints()}
    added: list[Case] = []
    omitted: list[Case] = []
    for case, parent_role in zip(cases, get_known_roles(cases, parent_manifest), strict=True):
        if case.is_model_labeled:
            is_held_out = case.patient in held_out_patients or parent_role.effective not in (None, "train")
            (omitted if is_held_out or labeled_images.intersection(case.get_fingerprints()) else added).append(case)
    split.train += added
    split.properties |= {"model_labeled": [case.name for case in added], "omitted": [case.name for case in omitted]}
    log_skipped_files("model-labelled cases that are held out or have another label", split.properties["omitted"])
