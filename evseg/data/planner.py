"""Derives a segmentation plan from the training cases."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evseg.data.description import plan_regions, read_dataset_description
from evseg.data.field_of_view import find_field_of_view_reason
from evseg.data.normalization import plan_normalization
from evseg.data.objects import plan_instances
from evseg.data.split import Split
from evseg.data.statistics import CaseStatistics
from evseg.data.structures import Structure, find_asymmetry, measure_structures
from evseg.io.mask_encoding import infer_mask_classes
from evseg.plan import ENCODER_ARCHITECTURES, Decision, Plan, merge_decisions
from evseg.presets import PRESETS, Preset
from evseg.transforms.channels import MIN_COLOR_IMAGE_FRACTION
from evseg.utils.errors import UserError, check_choice
from evseg.utils.parallel import map_or_raise

_MIN_STRUCTURE_WIDTH = 16
_MIN_SCALE = 0.125
_MAX_LEVELS = 5
_MIN_DOWNSAMPLED_SIZE = 8
_SPARSE_FOREGROUND = 0.1
_PATCH_FOREGROUND = 0.33
_SLICE_FOREGROUND = 0.5
_THICK_SLICE_RATIO = 3
_MIN_THICK_SLICE_FRACTION = 0.9
_MIN_PRETRAINED_SIZE = 96
"""The ResNet downsamples by 32, so its deepest feature map is under 3 x 3 on smaller images."""
_MIN_PRETRAINED_WIDTH = 4
"""The ResNet's decoder ends at half resolution, which loses thinner structures."""
_MIN_CONVNEXT_WIDTH = 8
"""The ConvNeXt's first features are at a quarter of the resolution, and the ResNet's at half."""
_PRETRAINED_LEARNING_RATE = 0.002
_BATCH_SIZE_RANGE = (2, 16)
_MIN_FIELD_OF_VIEW_BATCH_SIZE = 4
_MIN_TRAINING_TO_VALIDATION_PIXELS = 2
_MAX_EPOCH_FACTOR = 5

Structures = Sequence[Mapping[int, Structure]]
"""For each training case, its structures by class index. Each is empty for a volume."""


class _Resolution(NamedTuple):
    """
    Attributes:
        decisions: ``spacing``, ``image_size`` and ``scale``.
        shape: the median shape of the resampled images.
        pixel_size: the relative size of their pixels along each axis.
        thinnest_width: of any class in their pixels; infinite if no structure was measured.
        is_field_of_view: whether they are resized to ``image_size``.
    """

    decisions: list[Decision]
    shape: NDArray[Any]
    pixel_size: NDArray[Any]
    thinnest_width: float
    is_field_of_view: bool


def _plan_strides(patch: NDArray[Any], spacing: NDArray[Any]) -> list[list[int]]:
    """Downsample each axis while it is long enough, and at most twice as coarse as the finest."""
    strides: list[list[int]] = []
    size = patch.astype(float)
    while len(strides) < _MAX_LEVELS and (is_long := size >= _MIN_DOWNSAMPLED_SIZE).any():
        stride = 1 + (is_long & (spacing <= 2 * spacing[is_long].min()))
        strides.append(stride.tolist())
        size = size / stride
        spacing = spacing * stride
    return strides or [[1] * len(patch)]


def round_patch(patch: ArrayLike, strides: Sequence[Sequence[int]]) -> list[int]:
    """Round ``patch`` to a multiple of the total stride, with at least 2 positions along each downsampled axis."""
    total_stride = np.prod(strides, 0)
    positions = np.maximum((np.asarray(patch) / total_stride).round(), 2 - (total_stride == 1))
    return (positions * total_stride).astype(int).tolist()


def _plan_spacing(cases: Sequence[CaseStatistics]) -> NDArray[Any] | None:
    if any(case.spacing is None for case in cases):
        return None
    spacings = np.array([case.spacing for case in cases])
    spacing = np.median(spacings, 0)
    if spacing.max() > _THICK_SLICE_RATIO * spacing.min():  # thick slices: keep the resolution of the finer cases
        spacing[spacing.argmax()] = np.percentile(spacings[:, spacing.argmax()], 10)
    return spacing


def _find_thinnest_class(
    structures: Structures, zooms: Sequence[NDArray[Any]], class_names: Sequence[str]
) -> tuple[float, str] | None:
    """Return the 10th percentile of its width after ``zooms``, and its name; None if no structure was measured."""
    widths_by_class = defaultdict(list)
    for case_structures, zoom in zip(structures, zooms, strict=True):
        for index, structure in case_structures.items():
            widths_by_class[class_names[index]].append(structure.width * zoom.min())
    return min(((float(np.percentile(widths, 10)), name) for name, widths in widths_by_class.items()), default=None)


def _plan_scale(thinnest: tuple[float, str] | None, shape: NDArray[Any], preset: Preset) -> Decision:
    """A 2D image is downscaled, for context and speed, while the thinnest class stays wide enough."""
    if thinnest is None:
        return Decision({"scale": 1.0})
    width, name = thinnest
    scale = np.clip(max(_MIN_STRUCTURE_WIDTH / width, preset.min_image_size / shape.min()), _MIN_SCALE, 1).round(2)
    reason = f"guessed: the thinnest class, {name!r}, is {width:.3g} pixels wide and images are {shape.min():.0f}"
    return Decision({"scale": float(scale)}, reason)


def _plan_image_size(
    cases: Sequence[CaseStatistics],
    structures: Structures,
    class_names: Sequence[str],
    preset: Preset,
    overrides: Mapping[str, Any],
) -> Decision:
    """Images of one field of view are resized to one size, at which the thinnest class stays wide enough."""
    if len(cases[0].shape) != 2:
        return Decision({"image_size": None})
    if overrides.get("spacing") or "scale" in overrides or all(case.spacing is not None for case in cases):
        return Decision({"image_size": None}, "the images have a pixel size or a specified scale")
    sizes = [math.sqrt(case.shape.prod()) for case in cases]
    widths = [max((structure.width for structure in items.values()), default=0) for items in structures]
    reason = find_field_of_view_reason(sizes, widths, [case.has_field_stop for case in cases])
    if reason is None:
        return Decision({"image_size": None}, "guessed: one pixel size, since nothing indicates one field of view")
    thinnest = _find_thinnest_class(structures, [np.array([1 / size]) for size in sizes], class_names)
    image_size = max(preset.field_of_view_size, _MIN_STRUCTURE_WIDTH / thinnest[0] if thinnest else 0)
    image_size = min(image_size, float(np.median(sizes)))
    return Decision({"image_size": round(image_size)}, f"guessed: one field of view, since {reason}")


def _plan_resolution(
    cases: Sequence[CaseStatistics],
    structures: Structures,
    class_names: Sequence[str],
    preset: Preset,
    overrides: Mapping[str, Any],
) -> _Resolution:
    spacing = overrides.get("spacing", _plan_spacing(cases))
    spacing = None if spacing is None else np.array(spacing, float)
    size_decision = _plan_image_size(cases, structures, class_names, preset, overrides)
    image_size = overrides.get("image_size", size_decision.fields["image_size"])
    if image_size:
        zooms = [np.array([image_size / math.sqrt(case.shape.prod())]) for case in cases]
    else:
        zooms = [np.ones(1) if spacing is None or case.spacing is None else case.spacing / spacing for case in cases]
    shape = np.median([case.shape * zoom for case, zoom in zip(cases, zooms, strict=True)], 0)
    thinnest = _find_thinnest_class(structures, zooms, class_names)
    scale_decision = _plan_scale(None if image_size else thinnest, shape, preset)
    scale = overrides.get("scale", scale_decision.fields["scale"])
    rounded_spacing = None if spacing is None else [float(f"{size:.6g}") for size in spacing]
    spacing_count = sum(case.spacing is not None for case in cases)
    spacing_reason = f"{spacing_count} of {len(cases)} images have a pixel size"
    return _Resolution(
        decisions=[Decision({"spacing": rounded_spacing}, spacing_reason), size_decision, scale_decision],
        shape=shape * scale,
        pixel_size=np.ones(len(shape)) if spacing is None else spacing,
        thinnest_width=thinnest[0] * scale if thinnest else math.inf,
        is_field_of_view=bool(image_size),
    )


def _find_slice_axis(resolution: _Resolution) -> int:
    """A volume is sliced along its coarsest or shortest axis."""
    return int(np.lexsort((resolution.shape, -resolution.pixel_size.round(3)))[0])


def _has_thick_slices(cases: Sequence[CaseStatistics], axis: int) -> bool:
    """Return whether ``axis`` is much coarser than both others in nearly all volumes."""
    spacings = [case.spacing for case in cases if case.spacing is not None]
    thick_count = sum(spacing[axis] > _THICK_SLICE_RATIO * np.delete(spacing, axis).max() for spacing in spacings)
    return bool(thick_count >= _MIN_THICK_SLICE_FRACTION * len(cases))


def _plan_network(
    cases: Sequence[CaseStatistics],
    resolution: _Resolution,
    spatial_dims: int | None,
    *,
    is_rgb: bool,
    allows_pretrained: bool,
    allows_convnext: bool,
    inherited_architecture: str | None,
    overrides: Mapping[str, Any],
) -> Decision:
    """Decide ``architecture``, ``spatial_dims`` and ``slice_axis``. The pretrained encoder is 2D."""
    is_volume = len(resolution.shape) == 3
    slice_axis = overrides.get("slice_axis", _find_slice_axis(resolution)) if is_volume else None
    check_choice("plan::slice_axis", slice_axis, (None, 0, 1, 2))
    plane = resolution.shape if slice_axis is None else np.delete(resolution.shape, slice_axis)
    is_large_enough = plane.min() >= _MIN_PRETRAINED_SIZE and resolution.thinnest_width >= _MIN_PRETRAINED_WIDTH
    suits_pretrained = allows_pretrained and is_large_enough
    is_planar = not is_volume or all(case.shape.min() == 1 for case in cases)
    if spatial_dims is None and (is_planar or overrides.get("slice_axis") is not None):
        spatial_dims = 2
    elif spatial_dims is None:
        is_thick = slice_axis is not None and "patch" not in overrides and _has_thick_slices(cases, slice_axis)
        default = inherited_architecture or ("resnet_unet" if suits_pretrained and is_thick else "dynunet")
        spatial_dims = 2 if overrides.get("architecture", default) == "resnet_unet" else 3
    if inherited_architecture in ("dynunet", "resnet_unet", *["convnext_unet"] * (not is_volume)):
        architecture, reason = inherited_architecture, "as in the existing model"
    elif is_rgb and allows_convnext and not is_volume and resolution.thinnest_width >= _MIN_CONVNEXT_WIDTH:
        architecture, reason = "convnext_unet", "the images are in color, and no class is thin"
    elif is_rgb:
        architecture, reason = "resnet_unet", "the images are in color"
    elif suits_pretrained and spatial_dims == 2:
        architecture, reason = (
            "resnet_unet",
            f"a pretrained encoder for grayscale {'slices' if is_volume else 'images'}",
        )
    else:
        architecture, reason = "dynunet", f"a {spatial_dims}D network that is trained from scratch"
    is_sliced = is_volume and spatial_dims == 2
    fields = {
        "architecture": architecture,
        "spatial_dims": spatial_dims,
        "slice_axis": slice_axis if is_sliced else None,
    }
    return Decision(fields, reason)


def _plan_patch(
    resolution: _Resolution, slice_axis: int | None, preset: Preset, overrides: Mapping[str, Any]
) -> Decision:
    """The patch is the median image, with its longest side in millimetres reduced until it fits the preset."""
    patch = resolution.shape.copy()
    is_slice_axis = np.arange(len(patch)) == slice_axis
    patch[is_slice_axis] = 1
    spatial_dims = len(patch) - int(is_slice_axis.sum())
    side = max(preset.max_patch_side[spatial_dims], preset.field_of_view_size * resolution.is_field_of_view)
    side = side if slice_axis is None else preset.max_slice_side
    while patch.prod() > side**spatial_dims:
        patch[np.where(is_slice_axis, 0, patch * resolution.pixel_size).argmax()] *= 0.98
    if len(overrides.get("patch", patch)) != len(patch):
        raise UserError(f"plan::patch={overrides['patch']} must list {len(patch)} sizes, one for each axis.")
    patch = np.array(overrides.get("patch", patch))
    strides = _plan_strides(patch, resolution.pixel_size)
    rounded_patch = round_patch(patch, overrides.get("strides", strides))
    batch_size = int(np.clip(preset.batch_pixels // math.prod(rounded_patch), *_BATCH_SIZE_RANGE))
    batch_size = max(batch_size, _MIN_FIELD_OF_VIEW_BATCH_SIZE * resolution.is_field_of_view)
    is_3d_patch = slice_axis is not None and rounded_patch[slice_axis] > 1
    fields = {"patch": rounded_patch, "strides": strides, "batch_size": batch_size}
    return Decision(fields | ({"slice_axis": None} if is_3d_patch else {}))


def _plan_run_length(validation_pixels: float, batch_pixels: int, is_sliced: bool, preset: Preset) -> Decision:
    """Each epoch ends with a validation, so epochs are lengthened until that takes a small part of the time."""
    epoch_pixels = preset.min_steps_per_epoch * batch_pixels
    factor = math.ceil(_MIN_TRAINING_TO_VALIDATION_PIXELS * validation_pixels / epoch_pixels)
    steps_per_epoch = preset.min_steps_per_epoch * int(np.clip(factor, 1, _MAX_EPOCH_FACTOR))
    step_count = preset.slice_step_count if is_sliced else preset.step_count
    return Decision({"epochs": step_count // steps_per_epoch, "steps_per_epoch": steps_per_epoch})


def _plan_mirror(
    cases: Sequence[CaseStatistics], structures: Structures, class_names: Sequence[str], is_rgb: bool
) -> Decision:
    color_count = sum(case.color_fraction >= MIN_COLOR_IMAGE_FRACTION for case in cases)
    if not is_rgb or 2 * color_count <= len(cases):
        return Decision({"mirror": False}, "guessed: the images are not in color, and anatomy has a left and a right")
    asymmetry = find_asymmetry(structures, class_names)
    return Decision({"mirror": not asymmetry}, f"guessed: {asymmetry or 'color images, and no class has a side'}")


def create_plan(
    statistics: Sequence[CaseStatistics],
    *,
    split: Split,
    dataset_dir: Path | str,
    spatial_dims: int | None = None,
    mask_kind: str | None = None,
    ignore_value: int | None = None,
    pixel_size: float | None = None,
    preset: str = "cpu",
    allows_pretrained: bool = False,
    allows_convnext: bool = False,
    inherited_plan: Plan | None = None,
    **overrides: Any,
) -> Plan:
    """Derive a plan from the training cases; only the mask values come from all cases. Each guess is logged.

    Args:
        statistics: of all cases.
        split: selects the training cases.
        dataset_dir: may contain a ``dataset.json``.
        spatial_dims: 2 to segment volumes slice by slice.
        mask_kind: ``binary``, ``instances`` or ``classes``; inferred if None.
        ignore_value: a mask value to exclude from losses and metrics.
        pixel_size: of 2D images, in micrometres.
        preset: a key of :data:`evseg.presets.PRESETS`.
        allows_pretrained: whether grayscale data may use the pretrained encoder, if the preset does.
        allows_convnext: whether 2D color images without a thin class use the ConvNeXt encoder.
        inherited_plan: of an existing model, whose architecture is kept.
        overrides: replace fields of the plan.
    """
    training_names = {case.name for case in split.train}
    training = [item for item in statistics if item.case.name in training_names]
    file_dims = len(training[0].shape)
    if pixel_size and file_dims == 2:
        training = [replace(item, spacing=np.full(2, pixel_size / 1000)) for item in training]
    check_choice("preset", preset, PRESETS)
    preset_settings = PRESETS[preset]
    if spatial_dims is not None:
        check_choice(f"spatial_dims, for {file_dims}D files,", spatial_dims, range(2, file_dims + 1))
    description = read_dataset_description(dataset_dir)
    masks = [item.mask for item in statistics]
    has_instances = bool(overrides.get("instances"))
    classes = infer_mask_classes(masks, mask_kind, ignore_value, description.class_names, has_instances)
    encoding = classes.encoding
    structures: Structures = [{}] * len(training)
    if file_dims == 2:
        structures = list(map_or_raise(lambda item: measure_structures(item.case, encoding, classes.names), training))
    normalization = plan_normalization(training, description.channel_names, encoding.ignore, overrides)
    is_rgb = any(fields.get("intensity") == "rgb" for fields, _ in normalization)
    is_grayscale = normalization[0].fields["channels"] == 1
    resolution = _plan_resolution(training, structures, classes.names, preset_settings, overrides)
    allows_pretrained = allows_pretrained and is_grayscale and preset_settings.pretrains_grayscale
    network = _plan_network(
        training,
        resolution,
        spatial_dims,
        is_rgb=is_rgb,
        allows_pretrained=allows_pretrained,
        allows_convnext=allows_convnext,
        inherited_architecture=None if inherited_plan is None else inherited_plan.architecture,
        overrides=overrides,
    )
    patch = _plan_patch(resolution, network.fields["slice_axis"], preset_settings, overrides)
    batch_pixels = patch.fields["batch_size"] * math.prod(patch.fields["patch"])
    is_sliced = (network.fields | patch.fields)["slice_axis"] is not None
    has_encoder = overrides.get("architecture", network.fields["architecture"]) in ENCODER_ARCHITECTURES
    foreground = _SLICE_FOREGROUND if is_sliced else _PATCH_FOREGROUND
    is_sparse = np.median([item.foreground_fraction for item in training]) < _SPARSE_FOREGROUND
    decisions = [
        Decision({"preset": preset}, "--preset selects another"),
        Decision({"masks": encoding, "class_names": classes.names, "class_values": classes.values}, classes.reason),
        plan_regions(description, classes),
        *normalization,
        *resolution.decisions,
        network,
        patch,
        _plan_run_length(len(split.validation) * resolution.shape.prod(), batch_pixels, is_sliced, preset_settings),
        _plan_mirror(training, structures, classes.names, is_rgb),
        Decision({"foreground": foreground if is_sparse else 0.0}),
        Decision(
            {"learning_rate": _PRETRAINED_LEARNING_RATE if has_encoder else preset_settings.dynunet_learning_rate}
        ),
    ]
    overrides.pop("patch", None)  # it was rounded to a multiple of the strides
    return plan_instances(merge_decisions(decisions, overrides), training, pixel_size, overrides)
