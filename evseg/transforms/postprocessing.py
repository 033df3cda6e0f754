"""Conversion of a case's logits to its mask, confidence, uncertainty, review region and instances."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform
from monai.utils import convert_to_numpy, convert_to_tensor
from numpy.typing import NDArray
from torch import Tensor

from evseg.dirichlet import (
    NOVELTY_THRESHOLD,
    REGION_THRESHOLD,
    Dirichlet,
    Opinion,
    UncertaintyScores,
    compute_region_probability,
)
from evseg.expected_dice import QualityCalibration, compute_expected_overlap
from evseg.io.geometry import from_canonical, get_canonical_shape
from evseg.io.masks import to_class_indices
from evseg.io.volumes import apply_nrrd_orientation
from evseg.logit_stream import Logits, LogitStream, MapAssembler, iterate_blocks
from evseg.plan import PlanLike, parse_plan
from evseg.size_interval import SizeMargins, compute_expected_errors
from evseg.transforms.instances import SeparateInstances
from evseg.transforms.preprocessing import resize
from evseg.transforms.region_layers import get_region_layer_names
from evseg.utils.errors import UserError

if TYPE_CHECKING:
    from evseg.calibration.stored import Calibration
    from evseg.networks.heads import SoftmaxHead

LAYER_NAMES = ("seg", "confidence", "uncertainty", "review", "novelty", "instances")
"""The per-pixel attributes of :class:`Maps`. Each is a key of the data dictionary, and is exported as a file."""

MAX_OOD_SCORE = 1.0
"""A case with a higher ``strangeness`` is out of distribution."""

MAX_NOVEL_FRACTION = 0.05
"""A case whose novel pixels exceed this fraction is unlike the calibration cases, and has no guarantee."""


@dataclass(frozen=True)
class Maps:
    """The result for one case. Every array has the shape and the axes of the input.

    Attributes:
        seg: each pixel's class, as its value in the training masks.
        confidence: the largest expected probability.
        uncertainty: the vacuity; for a softmax model, 1 - confidence.
        review: the review region: the pixels that a person should check.
        instances: instance ids from 1, if the model separates instances.
        predicted_dice: the expected Dice of ``seg`` under the model's probabilities, calibrated on held-out cases.
        strangeness: the out-of-distribution score. Above 1, the review region has no guarantee.
        novelty: the fraction of the evidence that was discounted because the training data contain nothing like
            this region. ``confidence`` and ``uncertainty`` include the discount. None if no density is stored.
        size_margins: the half-widths of the size intervals. None if they are not calibrated.
        core_probability: from which instances are separated. None if the network has no such output.
        region_probabilities: the probability of each of the plan's regions, by name.
    """

    seg: NDArray[np.unsignedinteger]
    confidence: NDArray[np.float32]
    uncertainty: NDArray[np.float32]
    review: NDArray[np.bool_]
    instances: NDArray[np.int32] | None = None
    predicted_dice: float = math.nan
    strangeness: float = 0.0
    novelty: NDArray[np.float32] | None = None
    size_margins: SizeMargins | None = None
    core_probability: NDArray[np.float32] | None = None
    region_probabilities: dict[str, NDArray[np.float32]] = field(default_factory=dict)

    @cached_property
    def regions(self) -> dict[str, NDArray[np.bool_]]:
        """The mask of each of the plan's regions, by name: where it is more probable than its complement."""
        return {name: probability > REGION_THRESHOLD for name, probability in self.region_probabilities.items()}

    @cached_property
    def novel(self) -> NDArray[np.bool_]:
        """The novel region: the pixels that lost at least half of their evidence. It is part of ``review``."""
        return np.zeros(self.seg.shape, bool) if self.novelty is None else self.novelty >= NOVELTY_THRESHOLD

    @property
    def unfamiliar(self) -> bool:
        """Whether the image is out of distribution."""
        return self.strangeness > MAX_OOD_SCORE

    def get_layers(self) -> dict[str, NDArray[Any]]:
        """Return the per-pixel arrays that are present, by attribute name or by :func:`get_region_layer_names`."""
        layers = {name: getattr(self, name) for name in LAYER_NAMES}
        for name, (mask_name, probability_name) in get_region_layer_names(self.region_probabilities).items():
            layers |= {mask_name: self.regions[name], probability_name: self.region_probabilities[name]}
        return {name: layer for name, layer in layers.items() if layer is not None}

    @classmethod
    def from_data(cls, data: Mapping[Any, Any], key: Hashable = "pred") -> Maps:
        """Read a data dictionary that has passed :class:`EvidentialActivationsd`, with the mask under ``key``."""
        _check_activations_applied(data)
        layers = {name: convert_to_numpy(data[name])[0] for name in LAYER_NAMES if name in data}
        layers["seg"] = convert_to_numpy(data[key])[0].astype(data["class_values"].dtype, copy=False)
        return cls(
            **layers,
            predicted_dice=data["predicted_dice"],
            strangeness=data["strangeness"],
            size_margins=data.get("size_margins"),
            region_probabilities={
                name: convert_to_numpy(data[probability_name])[0]
                for name, (_, probability_name) in get_region_layer_names(data.get("region_names", ())).items()
            },
        )


def get_mask_dtype(class_values: Sequence[int]) -> np.dtype[Any]:
    """Return the smallest integer dtype that can represent ``class_values``."""
    return np.result_type(np.min_scalar_type(min(class_values)), np.min_scalar_type(max(class_values)))


def get_class_indices(seg: NDArray[Any], class_values: Sequence[int]) -> NDArray[Any]:
    """Return the class indices of a mask, in the smallest dtype. Of two classes, only the background's value counts."""
    if len(class_values) == 2:
        return (seg != class_values[0]).view(np.uint8)
    return to_class_indices(seg, class_values).astype(np.min_scalar_type(len(class_values)))


def resize_logits(logits: Logits, size: tuple[int, ...]) -> Logits:
    return logits.resize(size) if isinstance(logits, LogitStream) else resize(logits.contiguous(), size)


def _check_activations_applied(data: Mapping[Any, Any]) -> None:
    if "class_values" not in data:
        raise UserError("The data dictionary has no key 'class_values'. Apply EvidentialActivationsd to it first.")


@dataclass(frozen=True)
class _DefaultHead:
    """Equivalent to ``EvidentialHead(activation="exp")``, whose package this one cannot import."""

    classes: int | None

    def select_class_logits(self, logits: Tensor) -> Tensor:
        return logits[:, : self.classes].float().contiguous()

    def __call__(self, logits: Tensor) -> Opinion:
        return Dirichlet(self.select_class_logits(logits), "exp")


class Postprocessor:
    """The per-pixel computation that images, volumes and the tiles of a slide share.

    Args:
        head: converts logits to an opinion. The default is exponential evidence.
        calibration: the logit scaling, review threshold and out-of-distribution detector. Without it, logits are
            not scaled, no pixel is excluded from the review region, and the out-of-distribution score is 0.
        plan: provides the mask value of each class. Without it, masks hold class indices.
    """

    def __init__(
        self, *, head: SoftmaxHead | None = None, calibration: Calibration | None = None, plan: PlanLike | None = None
    ) -> None:
        self.plan = None if plan is None else parse_plan(plan)
        self.calibration = calibration
        self.novelty_channel = None if calibration is None else calibration.novelty_channel
        class_count = None if self.plan is None else len(self.plan.class_values)
        self.head = cast("SoftmaxHead", _DefaultHead(class_count)) if head is None else head

    def get_class_values(self, channel_count: int) -> NDArray[Any]:
        """Return each class's mask value, for logits with ``channel_count`` channels."""
        class_count = min(self.head.classes or channel_count, channel_count)
        values = list(range(class_count)) if self.plan is None else self.plan.class_values
        if len(values) != class_count:
            raise UserError(
                f"The head reads {class_count} class logits, but plan::class_values={values} has {len(values)} classes."
            )
        return np.array(values, get_mask_dtype(values))

    def _has_novelty(self, logits: Tensor) -> bool:
        return self.novelty_channel is not None and logits.shape[1] > self.novelty_channel

    def _compute_opinion(self, logits: Tensor) -> Opinion:
        return self.head(logits) if self.calibration is None else self.calibration(self.head, logits)

    def _compute_review_mask(self, scores: UncertaintyScores, tile: bool) -> Tensor:
        if self.calibration is None or self.calibration.review is None:
            return torch.ones_like(scores.uncertainty, dtype=torch.bool)
        return self.calibration.review.compute_mask(scores, tile=tile)

    def compute_maps(self, logits: Logits, *, tile: bool = False, estimate_dice: bool = True) -> Maps:
        """Return the maps at the resolution and in the axes of ``logits``, without instances or an OOD score.

        Args:
            logits: ``(1, channel, *spatial)``.
            tile: whether the logits cover only a region of their case, such as a tile of a slide.
            estimate_dice: whether to compute ``predicted_dice``, which is NaN otherwise.
        """
        class_values = self.get_class_values(logits.shape[1])
        seg = np.empty(logits.shape[2:], class_values.dtype)
        maps = MapAssembler(seg.shape)
        overlap = torch.zeros(2, len(class_values), dtype=torch.float64)
        quality = QualityCalibration() if self.calibration is None else self.calibration.quality
        size_calibration = None if self.calibration is None else self.calibration.size
        expected_errors = torch.zeros(len(class_values) - 1, dtype=torch.float64)
        regions = {} if self.plan is None else self.plan.get_region_indices()
        region_probabilities = {name: np.empty(logits.shape[2:], np.float32) for name in regions}

        for box, block in iterate_blocks(logits):
            opinion = self._compute_opinion(block)
            seg[box] = class_values[opinion.prediction[0, 0].cpu().numpy()]
            maps.write_blocks(
                box,
                confidence=opinion.confidence,
                uncertainty=opinion.uncertainty,
                novelty=opinion.novelty,
                error_probability=opinion.undiscounted.error_probability,
                undiscounted_uncertainty=None if opinion.novelty is None else opinion.undiscounted.uncertainty,
                core_probability=self._compute_core_probability(block),
            )
            for name, indices in regions.items():
                region_probabilities[name][box] = compute_region_probability(opinion, indices)[0, 0].cpu().numpy()
            if estimate_dice:
                overlap += compute_expected_overlap(opinion, quality.exponent).cpu()
            if size_calibration is not None:
                expected_errors += compute_expected_errors(opinion)

        uncertainty = maps.pop("undiscounted_uncertainty", maps["uncertainty"])
        scores = UncertaintyScores(uncertainty, maps.pop("error_probability"), maps.get("novelty"))
        maps["review"] = self._compute_review_mask(scores, tile)
        layers: dict[str, Any] = {name: values[0, 0].cpu().numpy() for name, values in maps.items()}
        return Maps(
            seg=seg,
            **layers,
            predicted_dice=quality.predict_dice(overlap) if estimate_dice else math.nan,
            size_margins=None if size_calibration is None else size_calibration.compute_margins(expected_errors),
            region_probabilities=region_probabilities,
        )

    def _compute_core_probability(self, logits: Tensor) -> Tensor | None:
        """The core logit is the channel at index ``head.classes``, or the last channel if that is None."""
        logits = logits[:, :-1] if self._has_novelty(logits) else logits
        index = -1 if self.head.classes is None else self.head.classes
        return logits[:, index, None].float().sigmoid() if index < logits.shape[1] else None

    def compute_ood_score(self, image: Tensor) -> float:
        """Return the out-of-distribution score of a preprocessed ``(channel, *spatial)`` image."""
        if self.calibration is None or self.calibration.familiarity is None:
            return 0.0
        return self.calibration.familiarity.compute_score(image)


def check_core_probability(core_probability: object) -> None:
    if core_probability is None:
        raise UserError(
            "Instance separation requires a core logit after the class logits, but the network has no such output "
            "channel. Remove separate from the config, or train with --instances true or CoreLoss."
        )


def _get_single_key(transform: MapTransform) -> Hashable:
    if len(transform.keys) != 1:
        raise UserError(f"{type(transform).__name__} requires exactly one key; got keys={list(transform.keys)}.")
    return transform.keys[0]


def _to_channel_first(layer: NDArray[Any], reference: object) -> Tensor:
    """Return a ``(*spatial)`` array as a ``(1, *spatial)`` tensor, with the metadata of ``reference`` if it has any."""
    # torch has no negative strides, and few operators for unsigned integers of more than 8 bits.
    is_wide_unsigned = layer.dtype.kind == "u" and layer.dtype.itemsize > 1
    array = layer.astype(np.promote_types(layer.dtype, np.int8)) if is_wide_unsigned else layer
    tensor = torch.from_numpy(array.copy() if min(array.strides) < 0 else array)[None]
    return MetaTensor(tensor).copy_meta_from(reference) if isinstance(reference, MetaTensor) else tensor


class EvidentialActivationsd(MapTransform):
    """Replace ``(channel, *spatial)`` logits with the mask, and add the other maps to the data dictionary.

    If the dictionary has ``image_scan``, as after ``LoadScand``, the logits are first resampled to that scan's shape,
    and the outputs are in its file's axes. The mask and the added maps are ``(1, *spatial)`` tensors on the CPU.

    The added keys are ``confidence``, ``uncertainty``, ``review``, ``novelty``, ``predicted_dice``,
    ``size_margins`` and ``strangeness`` (see :class:`Maps`), and, for :class:`SeparateInstancesd`, ``class_values``,
    ``core_probability`` and ``pixel_area``.
    Each of the plan's regions adds ``region_<name>`` and ``probability_<name>``.

    Args:
        keys: the key of the logits.
        head: as for :class:`Postprocessor`.
        calibration: as for :class:`Postprocessor`.
        plan: as for :class:`Postprocessor`.
        image_key: the key of the preprocessed image, from which the out-of-distribution score is computed.
    """

    accepts_streams = True

    def __init__(
        self,
        keys: KeysCollection,
        *,
        head: SoftmaxHead | None = None,
        calibration: Calibration | None = None,
        plan: PlanLike | None = None,
        image_key: str = "image",
    ) -> None:
        super().__init__(keys)
        self.key = _get_single_key(self)
        self.image_key = image_key
        self.postprocessor = Postprocessor(head=head, calibration=calibration, plan=plan)

    def _check_shape(self, logits: Tensor) -> None:
        plan = self.postprocessor.plan
        valid_dims = (2, 3) if plan is None else (len(plan.patch),)
        if logits.ndim - 1 not in valid_dims:
            raise UserError(
                f"{self.key!r} has shape {tuple(logits.shape)}, but EvidentialActivationsd requires "
                f"(channel, *spatial) with {' or '.join(map(str, valid_dims))} spatial axes. Decollate the batch."
            )

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        output = dict(data)
        output["strangeness"] = 0.0
        if self.image_key in data:
            image = convert_to_tensor(data[self.image_key], track_meta=False)
            output["strangeness"] = self.postprocessor.compute_ood_score(image)

        logits = data[self.key]
        if not isinstance(logits, LogitStream):
            logits = convert_to_tensor(logits, track_meta=False).detach()
            self._check_shape(logits)
            logits = logits[None]
        network_pixel_count = logits.shape[2:].numel()
        scan = data.get(f"{self.image_key}_scan")
        if f"{self.image_key}_inverse" in data:
            logits = data[f"{self.image_key}_inverse"](logits)
        elif scan is not None:
            logits = resize_logits(logits, get_canonical_shape(scan))

        maps = self.postprocessor.compute_maps(logits)
        layers = maps.get_layers()
        if maps.core_probability is not None:
            layers["core_probability"] = maps.core_probability
        # The metadata of the logits does not describe maps that were resampled to the scan's geometry.
        reference = data[self.key] if scan is None else None
        plan = self.postprocessor.plan
        for name, layer in layers.items():
            oriented = layer if scan is None else from_canonical(layer, apply_nrrd_orientation(scan, plan))
            output[self.key if name == "seg" else name] = _to_channel_first(oriented, reference)

        output["predicted_dice"] = maps.predicted_dice
        output["region_names"] = list(maps.region_probabilities)
        output["size_margins"] = maps.size_margins
        output["class_values"] = self.postprocessor.get_class_values(logits.shape[1])
        output["pixel_area"] = network_pixel_count / maps.seg.size
        return output


class SeparateInstancesd(MapTransform):
    """Add ``instances``, a ``(1, *spatial)`` tensor of instance ids, after :class:`EvidentialActivationsd`.

    A transform that edits the mask affects the instances only if it precedes this one.

    Args:
        keys: the key of the mask.
        separate: the array transform. The default is ``SeparateInstances()``.
    """

    def __init__(self, keys: KeysCollection, *, separate: SeparateInstances | None = None) -> None:
        super().__init__(keys)
        self.key = _get_single_key(self)
        self.separate = SeparateInstances() if separate is None else separate

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        _check_activations_applied(data)
        check_core_probability(data.get("core_probability"))
        classes = get_class_indices(convert_to_numpy(data[self.key])[0], data["class_values"])
        core_probability = convert_to_numpy(data["core_probability"])[0]
        instances = self.separate(classes, core_probability, data["pixel_area"])
        return {**data, "instances": _to_channel_first(instances, data[self.key])}
