"""A bundle's calibrations, as ``models/calibration.json`` stores them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torch import Tensor

from evseg.calibration.conformal import ReviewThreshold
from evseg.calibration.ood import OODDetector
from evseg.calibration.scaling import LogitScaling
from evseg.calibration.sizes import SizeCalibration
from evseg.dirichlet import DiscountedOpinion, Opinion
from evseg.expected_dice import QualityCalibration
from evseg.networks.heads import SoftmaxHead, to_plain_tensor

_FIELD_TYPES = {
    "scaling": LogitScaling,
    "review": ReviewThreshold,
    "familiarity": OODDetector,
    "size": SizeCalibration,
    "quality": QualityCalibration,
}
_SHARED_FIELDS = ("familiarity", "novelty_channel")
"""Fields that do not depend on the inferer, and are stored once."""

_CLASSIFIER_PROBABILITY_OFFSET = 8.0
"""About 5% of a classifier's held-out images are novel. Most are classified correctly, and must stay calibrated."""


@dataclass(frozen=True)
class Calibration:
    """What was fitted on held-out cases for one inferer setting.

    Attributes:
        scaling: scale and shift of the logits.
        threshold: the uncertainty that best separates correct from incorrect validation pixels, after scaling.
        uncalibrated_threshold: the same threshold before scaling.
        review: threshold of the review region; None for classification.
        familiarity: the case-level out-of-distribution detector; None for classification.
        inferer: the inferer settings, from :func:`get_inferer_settings`.
        novelty_channel: the channel that :class:`NoveltyNetwork` appends; None if no density is stored.
        size: the intervals of areas and volumes; None for classification, and until an older bundle is recalibrated.
        quality: converts the expected Dice to ``predicted_dice``.
        members: the number of averaged cross-validation members, or 0 for the bundle's single model.
        is_int8: whether it was fitted to the bundle's int8 model.
    """

    scaling: LogitScaling = field(default_factory=LogitScaling)
    threshold: float | None = None
    uncalibrated_threshold: float | None = None
    review: ReviewThreshold | None = None
    familiarity: OODDetector | None = None
    inferer: dict[str, Any] = field(default_factory=dict)
    novelty_channel: int | None = None
    size: SizeCalibration | None = None
    quality: QualityCalibration = field(default_factory=QualityCalibration)
    members: int = 0
    is_int8: bool = False

    def __call__(self, head: SoftmaxHead, logits: Tensor) -> Opinion:
        """Return the scaled opinion, discounted by the novelty channel if ``logits`` has one."""
        channel = self.novelty_channel
        if channel is None or logits.shape[1] <= channel:
            return self.scaling(head, logits)
        logits = to_plain_tensor(logits)
        opinion = self.scaling(head, logits[:, :channel])
        offset = _CLASSIFIER_PROBABILITY_OFFSET if logits.ndim == 2 else 0.0
        return DiscountedOpinion(opinion, logits[:, channel : channel + 1].float(), offset)

    def without_guarantee(self) -> Calibration:
        review = self.review and replace(self.review, cases=0)
        return replace(self, review=review, size=self.size and replace(self.size, cases=0))


def serialize_calibrations(calibrations: Sequence[Calibration]) -> dict[str, Any]:
    """The first calibration, for the bundle's default setting, is at the top level. The others are ``variants``."""
    default, *variants = map(asdict, calibrations)
    variants = [{key: value for key, value in variant.items() if key not in _SHARED_FIELDS} for variant in variants]
    return default | {"variants": variants}


def _parse_calibration(fields: Mapping[str, Any]) -> Calibration:
    parsed = {key: field_type(**fields[key]) for key, field_type in _FIELD_TYPES.items() if fields.get(key)}
    return Calibration(**{**fields, **parsed})


def parse_calibrations(stored: Mapping[str, Any]) -> list[Calibration]:
    """Invert :func:`serialize_calibrations`."""
    default = _parse_calibration({key: value for key, value in stored.items() if key != "variants"})
    shared = {key: getattr(default, key) for key in _SHARED_FIELDS}
    return [default, *(replace(_parse_calibration(variant), **shared) for variant in stored["variants"])]
