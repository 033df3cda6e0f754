"""Selects the images to which a bundle's feature density is fitted."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from evseg.calibration.density import FeatureDensity
from evseg.calibration.density_fit import fit_feature_density
from evseg.data.cases import Case
from evseg.data.datasets import CachedCaseDataset
from evseg.data.image_sets import ImageSet
from evseg.data.split import Split
from evseg.inferers.sliding_window import FlipSlidingWindowInferer
from evseg.plan import PlanLike, parse_plan
from evseg.transforms.preprocessing import normalize_uint8
from evseg.utils.logging import logger

_MAX_CASES = {"segmentation": 48, "classification": 8000}
"""The limit for the training cases, and for the held-out cases."""
_MAX_CROP_PATCHES = 8
"""An image is cropped to about this many patches, so that the cost does not depend on its size."""
_MIN_CROP_SIZE = 8
"""Descriptors also span neighbouring slices, so a slice-wise model is fitted to several at once."""
_CLASSIFICATION_BATCH_SIZE = 256
_MIN_GLASS_BRIGHTNESS = 0.8
"""As a fraction of the white level, in every channel."""


def _crop_image(image: Tensor, patch: Sequence[int], rng: np.random.Generator) -> Tensor:
    """Return a random crop of a ``(channel, *spatial)`` image, as a batch of one."""
    factor = _MAX_CROP_PATCHES ** (1 / len(patch))
    for axis, patch_size in enumerate(patch, 1):
        size = min(max(math.ceil(factor * patch_size), _MIN_CROP_SIZE), image.shape[axis])
        image = image.narrow(axis, int(rng.integers(image.shape[axis] - size + 1)), size)
    return image[None]


class DensityFitter:
    """Fits the feature density to the training cases, and its thresholds to the validation and review cases.

    At a new site, where there are fewer training cases than held-out ones, half of the latter take their place.

    Args:
        data: the preprocessed cases.
        split: their roles.
        plan: provides the task and the patch size.
    """

    def __init__(self, *, data: CachedCaseDataset | ImageSet, split: Split, plan: PlanLike) -> None:
        self.data = data
        self.plan = parse_plan(plan)
        self.training_cases = split.train
        self.held_out_cases = split.get_cases(("validation", "review"))
        if len(self.training_cases) < len(self.held_out_cases) // 2:
            self.training_cases = self.training_cases + self.held_out_cases[1::2]
            self.held_out_cases = self.held_out_cases[::2]

    def _load_images(self, cases: Sequence[Case]) -> list[Tensor]:
        rng = np.random.default_rng(0)
        cases = sorted(cases, key=lambda case: case.name)
        indices = rng.permutation(len(cases))[: _MAX_CASES[self.plan.task]]
        subset = self.data.get_subset([cases[index] for index in indices])
        if isinstance(subset, ImageSet):
            batches = torch.from_numpy(subset.images).split(_CLASSIFICATION_BATCH_SIZE)
            return [normalize_uint8(images, self.plan) for images in batches]
        return [_crop_image(sample.image, self.plan.patch, rng) for sample in subset]

    def _get_glass_levels(self) -> list[float]:
        plan = self.plan
        if plan.task == "classification" or len(plan.patch) != 2 or set(plan.get_normalizations()) != {"rgb"}:
            return []
        return [(_MIN_GLASS_BRIGHTNESS - mean) / std for mean, std in zip(plan.mean, plan.std, strict=True)]

    def fit(self, network: nn.Module, inferer: Callable[..., Tensor]) -> FeatureDensity | None:
        zooms: list[float] = []
        if isinstance(inferer, FlipSlidingWindowInferer):
            zooms = [float(zoom) for zoom in inferer.zooms]
            inferer = inferer.with_flips(False)
        density = fit_feature_density(
            network,
            inferer,
            training_images=self._load_images(self.training_cases),
            held_out_images=self._load_images(self.held_out_cases),
            patch=self.plan.patch,
            zooms=zooms,
            glass_levels=self._get_glass_levels(),
        )
        if density is None:
            logger.warning("The network has no convolutional feature maps, so the bundle has no novelty map.")
            return None
        logger.info("Novelty: feature density of %s.", ", ".join(density.layers))
        return density
