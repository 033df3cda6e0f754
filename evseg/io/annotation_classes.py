"""The classes of a dataset's annotations, and whether their names fit the classes of its other masks or of a model."""

from __future__ import annotations

from collections.abc import Sequence

from evseg.io.annotations import SELECTION_ADVICE, UNCLASSIFIED, find_class_index
from evseg.io.mask_kinds import MaskStatistics
from evseg.utils.errors import UserError


def list_annotation_names(masks: Sequence[MaskStatistics], background: str = "background") -> list[str]:
    """Return the names of the foreground classes that occur, in the order of their highest value in any file."""
    entries = {
        name.casefold(): (value, name)
        for value, name in sorted(entry for mask in masks for entry in mask.segment_names.items())
    }
    return [
        name for _, name in sorted(entries.values()) if name.casefold() not in (UNCLASSIFIED, background.casefold())
    ]


def check_annotation_names(masks: Sequence[MaskStatistics], class_names: Sequence[str], is_strict: bool) -> None:
    """Refuse each name that is no class. One foreground class takes any name that all masks share, unless
    ``is_strict``, and the unclassified objects.
    """
    is_binary = len(class_names) == 2
    if is_binary and not is_strict and len(list_annotation_names(masks, class_names[0])) <= 1:
        return
    problems: list[str] = []
    for mask in masks:
        for name in mask.segment_names.values():
            try:
                if name != UNCLASSIFIED or not is_binary:
                    find_class_index(name, class_names, mask.path)
            except UserError as error:
                problems += error.problems
    if problems:
        raise UserError(*problems)


def check_single_names(masks: Sequence[MaskStatistics], names: Sequence[str]) -> None:
    """Several names that never share a file may be spellings of one class."""
    if len(names) > 1 and all(len(mask.segment_names) <= 1 for mask in masks):
        raise UserError(
            f"{masks[0].path}: each mask has one segment, but the names differ: {', '.join(names[:4])}. "
            f"Specify --masks binary or --masks classes, or {SELECTION_ADVICE}."
        )
