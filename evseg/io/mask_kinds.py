"""Decides from all masks of a dataset whether they are binary or hold classes, and names the files that disagree."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from evseg.io.mask_blending import are_similar_intensities, find_blended_values, is_lossy_file
from evseg.io.mask_values import (
    MIN_FOREGROUND_BRIGHTNESS,
    SATURATED_VALUES,
    compute_brightness,
    format_mask_values,
    pack_rgb,
)
from evseg.io.scan import Scan
from evseg.utils.errors import UserError
from evseg.utils.labels import IGNORE_INDEX

_MAX_CLASS_COUNT = 32
_MIN_MAJORITY_SIZE = 3
_MAX_STRAY_PIXELS = 3


@dataclass(frozen=True)
class MaskStatistics:
    """The properties of one mask from which the dataset's encoding is inferred.

    Attributes:
        path: the mask file.
        counts: the pixel count of each mask value.
        intensity_levels: from :func:`find_blended_values`; None if the values are exact.
        palette_indices: the palette index of each mask value; empty without a palette.
        segment_names: the 3D Slicer segment name of each mask value; empty if the file has none.
        is_annotation: see :class:`Scan`.
    """

    path: Path
    counts: dict[int, int]
    intensity_levels: list[int] | None = None
    palette_indices: dict[int, int] = field(default_factory=dict)
    segment_names: dict[int, str] = field(default_factory=dict)
    is_annotation: bool = False

    @classmethod
    def from_mask(cls, path: Path, mask: Scan) -> MaskStatistics:
        values, pixel_counts = np.unique(mask.pixels, return_counts=True)
        counts = dict(zip(values.tolist(), pixel_counts.tolist(), strict=True))
        palette_indices = {}
        if mask.palette is not None:
            colors = pack_rgb(mask.palette.T).tolist()
            palette_indices = {value: colors.index(value) for value in counts}
        segment_names = {value: name for value, name in (mask.segment_names or {}).items() if value in counts}
        if mask.is_annotation:
            counts.pop(IGNORE_INDEX, None)
            return cls(path, {0: 0} | counts, segment_names=segment_names, is_annotation=True)
        intensity_levels = None if segment_names else find_blended_values(mask.pixels[0], path, values, pixel_counts)
        return cls(path, counts, intensity_levels, palette_indices, segment_names)

    def drop_value(self, value: int | None) -> MaskStatistics:
        return replace(
            self,
            counts={key: count for key, count in self.counts.items() if key != value},
            intensity_levels=self.intensity_levels and [level for level in self.intensity_levels if level != value],
            palette_indices={key: index for key, index in self.palette_indices.items() if key != value},
            segment_names={key: name for key, name in self.segment_names.items() if key != value},
        )

    @property
    def is_blended(self) -> bool:
        return self.intensity_levels is not None

    @property
    def foreground_values(self) -> list[int]:
        return sorted(self.counts.keys() - {0})

    @property
    def max_brightness(self) -> int:
        return int(compute_brightness(np.array([0, *self.counts])).max())

    def create_ambiguity_error(self, reason: str, options: str) -> UserError:
        return UserError(
            f"{self.path}: contains the values {format_mask_values(self.counts)}. {reason} Specify {options}."
        )


def count_values(masks: Sequence[MaskStatistics]) -> Counter[int]:
    """Return the pixel count of each value over all ``masks``."""
    pixel_counts: Counter[int] = Counter()
    for mask in masks:
        pixel_counts.update(mask.counts)
    return pixel_counts


def is_binary(masks: Sequence[MaskStatistics]) -> bool:
    """Return whether each mask has one foreground value, apart from blended edges, and all masks agree on it."""
    exact_values: set[int] = set()
    intensity_levels: set[int] = set()
    for mask in masks:
        if len(mask.foreground_values if mask.intensity_levels is None else mask.intensity_levels) > 1:
            return False
        if mask.is_blended and mask.max_brightness < MIN_FOREGROUND_BRIGHTNESS:
            return False
        exact_values.update(() if mask.is_blended else mask.foreground_values)
        intensity_levels.update(mask.intensity_levels or ())
    white_values = {1, *SATURATED_VALUES}
    if len({mask_name.casefold() for mask in masks for mask_name in mask.segment_names.values()}) > 1:
        return False
    if min(exact_values, default=0) < 0 or (len(exact_values) > 1 and not exact_values <= white_values):
        return False
    first, *others = [255 if value in white_values else value for value in (*exact_values, *intensity_levels)] or [0]
    return all(are_similar_intensities(first, other) for other in others)


def check_exact_values(masks: Sequence[MaskStatistics], *, is_explicit: bool) -> None:
    """Refuse the blended masks. If the kind is explicit, only a JPEG file or a minority of the masks is refused."""
    blended = [mask for mask in masks if mask.is_blended]
    if is_explicit and 2 * len(blended) >= len(masks):
        blended = [mask for mask in blended if is_lossy_file(mask.path)]
    if blended:
        raise UserError(
            *(
                f"{mask.path}: has {len(mask.counts)} values from JPEG compression or anti-aliasing, which cannot be "
                "assigned to classes or instances. Export it again as PNG without smoothing, or specify --masks binary."
                for mask in blended
            )
        )


def check_ignore_value(masks: Sequence[MaskStatistics]) -> None:
    """Ask about a value that commonly marks unlabeled pixels: a negative one, or 255 beside small label numbers."""
    values = sorted(count_values(masks).keys() - {0})
    suspects = values[:1] if min(values, default=0) < 0 else []
    if len(values) > 1 and values[-1] in SATURATED_VALUES and values[-2] < _MAX_CLASS_COUNT:
        suspects.append(values[-1])
    for value in suspects:
        example = max((mask for mask in masks if value in mask.counts), key=lambda mask: len(mask.counts))
        raise example.create_ambiguity_error(
            f"{value} could be a class or an ignore value.", f"--masks classes or --ignore_value {value}"
        )
    for mask in masks:
        indices = sorted(mask.palette_indices.values())
        if len(indices) > 1 and indices[-1] == 255 and indices[-2] < _MAX_CLASS_COUNT:
            raise UserError(
                f"{mask.path}: contains the palette indices {format_mask_values(indices)}. "
                "255 could be a class or an ignore value. Specify --masks classes or --ignore_value 255."
            )


def resembles_instance_ids(masks: Sequence[MaskStatistics]) -> bool:
    """Return whether the masks number a varying count of objects from 1, or share no foreground value."""
    masks = [mask for mask in masks if mask.foreground_values]
    values = count_values(masks).keys() - {0}
    value_counts = {len(mask.foreground_values) for mask in masks}
    is_consecutive = [mask.foreground_values[-1] == len(mask.foreground_values) for mask in masks]
    is_numbered = np.mean(is_consecutive) > 0.5 and max(value_counts) > 2 and len(value_counts) > 1
    # Ids that are unique within the dataset, or random colors, occur in one mask each.
    has_unique_values = len(masks) > _MIN_MAJORITY_SIZE and len(values) == sum(
        len(mask.foreground_values) for mask in masks
    )
    return bool(is_numbered or has_unique_values)


def _check_instance_ids(masks: Sequence[MaskStatistics], values: Collection[int]) -> None:
    if len(values) > _MAX_CLASS_COUNT or resembles_instance_ids(masks):
        raise max(masks, key=lambda mask: len(mask.counts)).create_ambiguity_error(
            "They could be instance ids or class values.", "--masks instances or --masks classes"
        )


def _find_outliers(masks: Sequence[MaskStatistics], values: Collection[int]) -> list[MaskStatistics]:
    """Return the masks that are probably in another encoding than the rest, or that have stray pixels."""
    components = DisjointSet(values)
    for mask in masks:
        for value in mask.foreground_values[1:]:
            components.merge(mask.foreground_values[0], value)
    roots = [components[mask.foreground_values[0]] for mask in masks]
    majority_root, majority_size = Counter(roots).most_common(1)[0]
    minority = [mask for mask, root in zip(masks, roots, strict=True) if root != majority_root]
    if majority_size < _MIN_MAJORITY_SIZE:
        return []
    if len(minority) == 1 or any(len(mask.foreground_values) > 1 for mask in minority):
        return minority
    multivalued = [mask for mask in masks if mask.foreground_values not in ([value] for value in SATURATED_VALUES)]
    if len(multivalued) == 1:
        return multivalued
    stray_values = {value for value, count in count_values(masks).items() if count <= _MAX_STRAY_PIXELS}
    return [mask for mask in masks if stray_values & set(mask.foreground_values)]


def check_class_values(masks: Sequence[MaskStatistics]) -> None:
    """Raise a question, with the options that settle it, unless the values of non-binary masks must be classes."""
    check_exact_values(masks, is_explicit=False)
    masks = [mask for mask in masks if mask.foreground_values]
    values = count_values(masks).keys() - {0}
    _check_instance_ids(masks, values)
    check_ignore_value(masks)
    indices = {mask.palette_indices.get(value, value) for mask in masks for value in mask.foreground_values}
    if len(indices) == len(values) and indices == set(range(1, len(values) + 1)):
        return
    if outliers := _find_outliers(masks, values):
        outlier_paths = {mask.path for mask in outliers}
        common_values = format_mask_values(count_values([mask for mask in masks if mask.path not in outlier_paths]))
        reason = f"The other masks contain {common_values}."
        options = "--masks classes or --masks binary, or correct the file"
        raise UserError(*(mask.create_ambiguity_error(reason, options).problems[0] for mask in outliers))
