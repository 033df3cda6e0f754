"""Derives the encoding of a dataset's masks, by one rule for training, evaluation and calibration.

An option is obeyed. Otherwise segment names or ``dataset.json`` decide, and otherwise the values of all masks.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from evseg.io.annotation_classes import check_annotation_names, check_single_names, list_annotation_names
from evseg.io.mask_kinds import (
    MaskStatistics,
    check_class_values,
    check_exact_values,
    check_ignore_value,
    count_values,
    is_binary,
    resembles_instance_ids,
)
from evseg.io.mask_values import MIN_FOREGROUND_BRIGHTNESS, SATURATED_VALUES, format_mask_values, is_packed_color
from evseg.io.masks import MASK_KINDS
from evseg.plan import MaskEncoding, Plan
from evseg.utils.errors import UserError, check_choice

_WHITE = 255


class MaskClasses(NamedTuple):
    """
    Attributes:
        encoding: how the masks are decoded.
        values: the value of each class in exported masks.
        names: the name of each class.
        reason: what decided the encoding.
    """

    encoding: MaskEncoding
    values: list[int]
    names: list[str]
    reason: str


def _drop_ignored(
    masks: Sequence[MaskStatistics], ignore: int | None, declared: Mapping[int, str]
) -> tuple[list[MaskStatistics], int | None]:
    """Return the masks without the ignored value, and that value. ``ignore`` may be a palette index."""
    if ignore is None:
        ignore = next((value for value, name in declared.items() if name == "ignore"), None)
    values_by_palette_index = {index: value for mask in masks for value, index in mask.palette_indices.items()}
    if ignore in values_by_palette_index and not any(ignore in mask.counts for mask in masks):
        ignore = values_by_palette_index[ignore]
    return [mask.drop_value(ignore) for mask in masks], ignore


def _create_foreground_encoding(masks: Sequence[MaskStatistics], kind: str, ignore: int | None) -> MaskEncoding:
    """Return a ``binary`` or ``instances`` encoding that reads each value alike in all masks."""
    values = count_values(masks)
    has_colors = any(map(is_packed_color, values))
    has_blended_masks = any(mask.is_blended for mask in masks)
    is_on_white = has_colors and not has_blended_masks and values[_WHITE] > values[0] == 0
    maximum = max(mask.max_brightness for mask in masks)
    threshold: float | None = 0.0
    if is_binary(masks):
        threshold = None
    elif kind == "instances":
        check_exact_values(masks, is_explicit=True)
    elif has_blended_masks or any(mask.intensity_levels is None and len(mask.foreground_values) > 1 for mask in masks):
        is_grayscale_image = MIN_FOREGROUND_BRIGHTNESS <= maximum <= _WHITE or maximum in SATURATED_VALUES
        if has_blended_masks or (is_grayscale_image and not has_colors):
            threshold = maximum / 2
    fields = {"kind": kind, "values": [_WHITE * is_on_white, 1], "ignore": ignore, "threshold": threshold}
    return MaskEncoding.model_validate(fields)


def _collect_segments(masks: Sequence[MaskStatistics]) -> tuple[dict[int, str], bool]:
    """Return the segment names by class value, and whether every file uses those values."""
    spellings: dict[str, str] = {}
    value_counts: dict[str, Counter[int]] = defaultdict(Counter)
    for mask in masks:
        for value, name in mask.segment_names.items():
            value_counts[spellings.setdefault(name.casefold(), name)][value] += 1
    common_values = {name: counts.most_common(1)[0][0] for name, counts in value_counts.items()}
    names = sorted(common_values, key=lambda name: (common_values[name], name))
    if len(set(common_values.values())) < len(names):
        return dict(enumerate(names, 1)), False
    return {common_values[name]: name for name in names}, all(len(counts) == 1 for counts in value_counts.values())


def _infer_segment_classes(masks: Sequence[MaskStatistics], ignore: int | None, is_explicit: bool) -> MaskClasses:
    segments, is_consistent = _collect_segments(masks)
    unnamed = [
        mask
        for mask in masks
        if set(mask.foreground_values) - (mask.segment_names or (segments if is_consistent else {})).keys()
    ]
    if unnamed:
        raise UserError(
            *(
                f"{mask.path}: has no segment names for the values {format_mask_values(mask.foreground_values)}, but "
                "other masks identify classes by name. Save it from 3D Slicer as a segmentation."
                for mask in unnamed
            )
        )
    if not is_explicit and len(segments) > 1 and all(len(mask.segment_names) <= 1 for mask in masks):
        example = next(mask for mask in masks if mask.segment_names)
        raise example.create_ambiguity_error(
            f"Each mask has one segment, but the names differ: {', '.join(list(segments.values())[:4])}.",
            "--masks binary or --masks classes",
        )
    values = [0, *segments]
    encoding = MaskEncoding(kind="classes", values=values, ignore=ignore, segments=list(segments.values()))
    class_values = values if len(values) > 2 else [0, 1]
    return MaskClasses(encoding, class_values, ["background", *segments.values()], "the segment names in the files")


def _infer_annotation_classes(masks: Sequence[MaskStatistics], kind: str | None) -> MaskClasses:
    names = list_annotation_names(masks)
    if kind is None:
        check_single_names(masks, names)
    if kind in ("binary", "instances") or not names:
        class_names = ["background", names[0] if len(names) == 1 else "foreground"]
        encoding = MaskEncoding(kind="instances" if kind == "instances" else "binary")
        return MaskClasses(encoding, [0, 1], class_names, f"--masks {kind}" if kind else "no object has a class")
    class_names = ["background", *names]
    check_annotation_names(masks, class_names, is_strict=True)
    values = list(range(len(class_names)))
    encoding = MaskEncoding(kind="classes", values=values, segments=names)
    return MaskClasses(encoding, values, class_names, "the class names in the files")


def _order_class_values(masks: Sequence[MaskStatistics]) -> tuple[list[int], list[int]]:
    """Return the mask values, background first, and the number of each: the value, or its palette index or rank."""
    pixel_counts = count_values(masks)
    palette_entries = {entry for mask in masks for entry in mask.palette_indices.items()}
    palette_indices = dict(palette_entries)
    if len(palette_entries) == len(palette_indices) == len(set(palette_indices.values())) == len(pixel_counts):
        values = sorted(pixel_counts, key=palette_indices.__getitem__)
        return values, [palette_indices[value] for value in values]
    if any(map(is_packed_color, pixel_counts)):
        candidates = [value for value in (0, _WHITE) if value in pixel_counts] or list(pixel_counts)
        background = max(candidates, key=pixel_counts.__getitem__)
        values = sorted(pixel_counts, key=lambda value: (value != background, value))
        return values, list(range(len(values)))
    values = sorted(pixel_counts, key=lambda value: (value != 0, value))
    return values, values


def _check_declared_values(masks: Sequence[MaskStatistics], declared: Mapping[int, str]) -> None:
    check_exact_values(masks, is_explicit=False)
    reason = f"dataset.json declares only {format_mask_values(declared)}."
    problems = [
        mask.create_ambiguity_error(reason, "--masks or --ignore_value, or correct the file").problems[0]
        for mask in masks
        if mask.foreground_values
        and set(mask.foreground_values) - declared.keys()
        and not set(mask.palette_indices.values() or [None]) <= declared.keys()
    ]
    if problems:
        raise UserError(*problems)


def _infer_kind(masks: Sequence[MaskStatistics], declared: Mapping[int, str], instances: bool) -> tuple[str, str]:
    """Return the kind and the reason, or raise a :class:`UserError` if the values are ambiguous."""
    values = count_values(masks)
    blended_count = sum(mask.is_blended for mask in masks)
    if declared and not blended_count and values.keys() <= declared.keys():
        return "classes", "dataset.json declares these values"
    if is_binary(masks):
        edge_note = f"; {blended_count} of {len(masks)} have blended edges and are thresholded" * bool(blended_count)
        return "binary", f"guessed: each mask has one foreground value{edge_note}"
    if instances and len(declared.keys() - {0}) <= 1 and not blended_count and resembles_instance_ids(masks):
        check_ignore_value(masks)
        return "instances", "guessed: --instances true, and the mask values resemble instance ids"
    is_image_encoding = any(map(is_packed_color, values)) or values.keys() & declared.keys() <= {0}
    if declared and not is_image_encoding:
        _check_declared_values(masks, declared)
    check_class_values(masks)
    return "classes", f"guessed: the masks share the values {format_mask_values(values)}"


def infer_mask_classes(
    masks: Sequence[MaskStatistics],
    kind: str | None = None,
    ignore: int | None = None,
    declared: Mapping[int, str] | None = None,
    instances: bool = False,
) -> MaskClasses:
    """Return the classes of a training dataset.

    Args:
        masks: one entry for each mask of the dataset.
        kind: one of :data:`MASK_KINDS`, or None to infer it.
        ignore: a mask value or palette index to exclude from losses and metrics.
        declared: the class names by value, from ``dataset.json``.
        instances: whether the model separates instances. Values that resemble instance ids are then read as such.
    """
    declared = declared or {}
    check_choice("masks", kind or "binary", MASK_KINDS)
    if annotations := [mask for mask in masks if mask.is_annotation]:
        rasters = [mask for mask in masks if not mask.is_annotation]
        if len(count_values(rasters)) > 1:  # they define the classes, which the annotations name
            classes = infer_mask_classes(rasters, kind, ignore, declared, instances)
            if kind in (None, "classes"):
                check_annotation_names(annotations, classes.names, is_strict=bool(classes.encoding.segments))
            return classes
        if any(mask.segment_names for mask in annotations):
            return _infer_annotation_classes(annotations, kind)
    masks, ignore = _drop_ignored(masks, ignore, declared)
    if len(values := count_values(masks)) < 2:
        raise UserError(
            f"{masks[0].path}: this and all other masks contain only {format_mask_values(values)}. "
            "At least one mask must contain foreground."
        )
    if kind in (None, "classes") and any(mask.segment_names for mask in masks):
        return _infer_segment_classes(masks, ignore, is_explicit=kind is not None)
    kind, reason = _infer_kind(masks, declared, instances) if kind is None else (kind, f"--masks {kind}")
    if kind == "classes":
        check_exact_values(masks, is_explicit=True)
        mask_values, numbers = _order_class_values(masks)
        encoding = MaskEncoding(kind="classes", values=mask_values, ignore=ignore)
    else:
        encoding = _create_foreground_encoding(masks, kind, ignore)
        mask_values = numbers = [0, 1]
    has_numbers = any(mask.palette_indices for mask in masks)
    default_names = ["foreground"] if len(numbers) == 2 else [f"class_{number}" for number in numbers[1:]]
    keys = numbers if has_numbers and set(numbers) <= declared.keys() else mask_values
    names = [declared.get(key, name) for key, name in zip(keys, ["background", *default_names], strict=True)]
    return MaskClasses(encoding, numbers if len(numbers) > 2 else [0, 1], names, reason)


def _match_model_classes(
    masks: Sequence[MaskStatistics], plan: Plan, ignore: int | None, declared: Mapping[int, str]
) -> MaskEncoding:
    """Return a ``classes`` encoding. Names, if the data and the model share them, take precedence over values."""
    values = plan.masks.values if plan.masks.kind == "classes" else [0, 1]
    present_values = count_values(masks)
    if plan.masks.kind != "classes" and len(present_values) == 2:
        values = _order_class_values(masks)[0]
    names = [name.casefold() for name in plan.class_names[1:]]
    declared_values = {name.casefold(): value for value, name in declared.items()}
    if declared_values.keys() >= set(names) and present_values.keys() <= declared.keys():
        values = [values[0], *(declared_values[name] for name in names)]
    segments, is_consistent = _collect_segments(masks)
    shares_names = bool({name.casefold() for name in segments.values()} & set(names))
    segment_names = plan.masks.segments or (plan.class_names[1:] if shares_names or not is_consistent else None)
    return MaskEncoding(kind="classes", values=values, ignore=ignore, segments=segment_names)


def infer_evaluation_encoding(
    masks: Sequence[MaskStatistics],
    plan: Plan,
    kind: str | None = None,
    ignore: int | None = None,
    declared: Mapping[int, str] | None = None,
) -> MaskEncoding:
    """Return the encoding that maps ``masks`` to a trained model's classes. See :func:`infer_mask_classes`.

    The options that the model was trained with still apply, and masks that they do not settle raise its question.
    """
    declared = declared or {}
    stored = plan.masks
    if kind in (None, "classes") or len(plan.class_names) > 2:
        annotations = [mask for mask in masks if mask.is_annotation]
        check_annotation_names(annotations, plan.class_names, is_strict=bool(stored.segments))
    if not (masks := [mask for mask in masks if not mask.is_annotation]):
        return stored
    masks, ignore = _drop_ignored(masks, ignore, declared)
    if ignore is None:
        masks, ignore = _drop_ignored(masks, stored.ignore, {})
    if (kind or stored.kind) == "classes":
        check_exact_values(masks, is_explicit=True)
        return _match_model_classes(masks, plan, ignore, declared)
    if len(plan.class_names) > 2:
        raise UserError(f"masks={kind!r} has one foreground class, but the model has {len(plan.class_names) - 1}.")
    if kind is not None:
        return _create_foreground_encoding(masks, kind, ignore)

    maximum = max(mask.max_brightness for mask in masks)
    if stored.kind == "binary" and stored.threshold is not None and maximum > stored.threshold:
        return stored.model_copy(update={"ignore": ignore})
    if not is_binary(masks):
        if stored.kind == "instances":
            check_ignore_value(masks)
        else:
            check_class_values(masks)
            raise max(masks, key=lambda mask: len(mask.counts)).create_ambiguity_error(
                f"All masks contain {format_mask_values(count_values(masks))}, but the model has one foreground class.",
                "--masks binary, --masks instances or --ignore_value",
            )
    return _create_foreground_encoding(masks, stored.kind, ignore)
