"""The default augmentation for a plan."""

from __future__ import annotations

from evseg.plan import PlanLike, parse_plan
from evseg.transforms.intensity import RandIntensityJitter, RandStainJitter
from evseg.transforms.random import Augmentation
from evseg.transforms.spatial import RandAffineElasticGrid


def build_spatial_augmentation(plan: PlanLike) -> RandAffineElasticGrid:
    """Return flips and arbitrary rotations if ``plan.mirror`` is set, and small deformations otherwise."""
    if parse_plan(plan).mirror:
        return RandAffineElasticGrid()
    return RandAffineElasticGrid(degrees=12.0, zoom=1.12, stretch=1.06, elastic=0.012, flips=False)


def build_intensity_augmentations(plan: PlanLike) -> list[Augmentation]:
    """Return stain jitter for RGB images, and gain and offset jitter otherwise."""
    plan = parse_plan(plan)
    if plan.intensity == "rgb":
        return [RandStainJitter(mean=plan.mean, std=plan.std, strength=0.15)]
    schemes = set(plan.get_normalizations())
    if schemes & {"none", "minmax"}:  # their scale is unknown or narrow, so a fixed offset could erase the signal
        return [RandIntensityJitter(strength=0.02)]
    return [RandIntensityJitter(strength=0.2 if schemes == {"mri"} else 0.1)]
