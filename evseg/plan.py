"""The plan: the data-dependent settings of a model, derived once and stored in the trained bundle."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from evseg.utils.config_text import escape_config_text, unescape_config_text
from evseg.utils.errors import UserError
from evseg.utils.logging import logger
from evseg.utils.schema import format_validation_errors

IMAGENET_MEAN = [0.485, 0.456, 0.406]
IMAGENET_STD = [0.229, 0.224, 0.225]

ENCODER_ARCHITECTURES = ("resnet_unet", "convnext_unet")
"""The 2D architectures with a pretrained encoder."""

Normalization = Literal["rgb", "ct", "mri", "fixed", "minmax", "none"]
ConfigText = Annotated[str, AfterValidator(unescape_config_text), PlainSerializer(escape_config_text)]
"""A user's text. It is escaped in a config, and literal in a :class:`Plan`."""
ClipRange = Annotated[list[float], Field(min_length=2, max_length=2)]


class MaskEncoding(BaseModel):
    """How mask values map to class indices.

    Attributes:
        kind: ``binary`` (thresholded), ``instances`` (each value above 0 is an object) or ``classes``.
        values: for ``classes``, the mask value of each class, background first.
        ignore: a mask value that is excluded from losses and metrics.
        threshold: the brightness above which a pixel is foreground. None is half the maximum of each binary mask.
        segments: for ``classes``, the 3D Slicer segment name of each foreground class. It takes precedence over
            ``values`` in a file that names its segments.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    kind: Literal["binary", "instances", "classes"] = "binary"
    values: list[int] = [0, 1]
    ignore: int | None = None
    threshold: float | None = None
    segments: list[ConfigText] | None = None


class Region(BaseModel):
    """A union of foreground classes, such as a whole tumour. ``values`` are among the plan's ``class_values``."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    name: Annotated[ConfigText, Field(min_length=1)]
    values: Annotated[list[int], Field(min_length=1)]


class Plan(BaseModel):
    """docs/options.md defines each field. Config expressions read a field as ``@plan['channels']``."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    task: Literal["segmentation", "classification"] = "segmentation"
    preset: Literal["cpu", "small_gpu", "gpu"] = "cpu"
    spatial_dims: Literal[2, 3] = 2
    slice_axis: Literal[0, 1, 2] | None = None
    channels: PositiveInt
    class_names: list[ConfigText]
    class_values: list[int] = [0, 1]
    masks: MaskEncoding = MaskEncoding()
    regions: list[Region] = []
    grayscale: bool = False
    intensity: Normalization | list[Normalization] = "rgb"
    white_level: PositiveFloat | None = None
    mean: list[float]
    std: list[PositiveFloat]
    clip: ClipRange | list[ClipRange | None] | None = None
    spacing: list[PositiveFloat] | None = None
    nrrd_orientation: Literal["itk", "initials"] = "itk"
    image_size: PositiveInt | None = None
    scale: PositiveFloat = 1.0
    patch: list[PositiveInt]
    batch_size: PositiveInt = 2
    strides: list[list[PositiveInt]] = []
    architecture: Literal["resnet_unet", "convnext_unet", "dynunet", "convnet", "external"] = "dynunet"
    mirror: bool = False
    foreground: Annotated[float, Field(ge=0, le=1)] = 0.0
    learning_rate: PositiveFloat = 0.008
    epochs: PositiveInt = 100
    steps_per_epoch: PositiveInt = 50
    instances: bool = False
    core_margin: list[NonNegativeFloat] | None = None
    min_core_area: NonNegativeInt = 32
    min_object_area: NonNegativeInt | None = None
    fill_holes: bool = True

    def __getitem__(self, field: str) -> Any:
        return self.model_dump()[field]

    def get_normalizations(self) -> list[Normalization]:
        """Return ``intensity`` for each channel."""
        return self.intensity if isinstance(self.intensity, list) else [self.intensity] * self.channels

    def get_clip_ranges(self) -> list[Any]:
        """Return ``clip`` for each channel: the lower and upper limit, or None."""
        is_shared = not self.clip or isinstance(self.clip[0], float)
        return [self.clip or None] * self.channels if is_shared else list(self.clip or ())

    def get_region_indices(self) -> dict[str, list[int]]:
        """Return the class indices of each region, by name."""
        return {region.name: sorted(set(map(self.class_values.index, region.values))) for region in self.regions}

    def with_pixel_size(self, pixel_size: float | None) -> Plan:
        """Return the same network's plan for 2D images whose default pixel size is ``pixel_size`` micrometres."""
        if not pixel_size or len(self.patch) != 2:
            return self
        spacing = pixel_size / 1000
        previous_spacing = self.spacing[0] if self.spacing and not self.image_size else spacing
        scale = round(self.scale * spacing / previous_spacing, 6)
        return self.model_copy(update={"spacing": [spacing] * 2, "scale": scale})


PlanLike = Plan | Mapping[str, Any]


def parse_plan(plan: PlanLike) -> Plan:
    """Validate the ``plan`` mapping of a config."""
    try:
        parsed = Plan.model_validate(plan)
    except ValidationError as error:
        raise UserError(*format_validation_errors(error, Plan.model_fields, prefix="plan::")) from error
    for name, values in (("intensity", parsed.get_normalizations()), ("clip", parsed.get_clip_ranges())):
        if len(values) != parsed.channels:
            raise UserError(f"plan::{name}={parsed[name]} must list {parsed.channels} values, one for each channel.")
    if parsed.slice_axis is not None and (len(parsed.patch) != 3 or parsed.patch[parsed.slice_axis] != 1):
        raise UserError(f"plan::slice_axis={parsed.slice_axis} requires a 3D plan::patch with size 1 along that axis.")
    if parsed.architecture == "resnet_unet" and len(parsed.patch) == 3 and parsed.slice_axis is None:
        raise UserError(
            "plan::architecture='resnet_unet' is 2D, so volumes require spatial_dims=2 and a patch of 1 slice."
        )
    if parsed.architecture == "convnext_unet" and len(parsed.patch) == 3:
        raise UserError("plan::architecture='convnext_unet' requires 2D images. Use resnet_unet for a volume's slices.")
    if parsed.image_size and len(parsed.patch) != 2:
        raise UserError(f"plan::image_size={parsed.image_size} requires 2D images. Use plan::spacing for volumes.")
    if parsed.core_margin is not None and len(parsed.core_margin) != len(parsed.patch):
        raise UserError(
            f"plan::core_margin={parsed.core_margin} must list {len(parsed.patch)} values, one for each axis."
        )
    for region in parsed.regions:
        if not set(region.values) <= set(parsed.class_values[1:]):
            raise UserError(
                f"plan::regions: {region.name!r} has the values {region.values}, but the foreground classes are "
                f"{parsed.class_values[1:]}."
            )
    if len(parsed.get_region_indices()) < len(parsed.regions):
        raise UserError(f"plan::regions must have distinct names; got {[region.name for region in parsed.regions]}.")
    return parsed


class Decision(NamedTuple):
    """Fields of a plan. If they have a ``reason``, they are logged with it."""

    fields: dict[str, Any]
    reason: str | None = None


def merge_decisions(decisions: Sequence[Decision], overrides: Mapping[str, Any]) -> Plan:
    """Return the plan of ``decisions`` and the user's ``overrides``. Log each decision's first field and reason."""
    plan = parse_plan({key: value for fields, _ in decisions for key, value in fields.items()} | dict(overrides))
    for fields, reason in decisions:
        key = next(iter(fields))
        if reason is not None:
            value = plan.masks.kind if key == "masks" else getattr(plan, key)
            value = {region.name: region.values for region in plan.regions} if key == "regions" else value
            logger.info("Plan: %s = %s (%s)", key, value, f"--plan::{key}" if key in overrides else reason)
    return plan
