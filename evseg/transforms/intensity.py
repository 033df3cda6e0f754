"""Random color and intensity augmentations: batched on the device, and as a MONAI dictionary transform."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.transforms import MapTransform, RandomizableTransform
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import avg_pool2d

from evseg.io.scan import UNIT_RANGE_LIMIT, get_white_level
from evseg.transforms.arrays import convert_like, describe_entry, get_channel_first_array
from evseg.transforms.random import sample_uniform
from evseg.utils.errors import UserError

_MIN_TRANSMITTANCE = 1 / 255
_MAX_SEED = 2**31 - 1
_MAX_Z_SCORE = 16
"""An image with negative values and a maximum below this value is assumed to be normalized, not nearly black."""


def _reshape_for_broadcast(values: Tensor, images: Tensor) -> Tensor:
    """Move ``(batch or 1, channel or 1)`` values to the device of ``images``, and append singleton spatial axes."""
    return values.to(images.device, non_blocking=True).reshape(*values.shape, *[1] * (images.ndim - 2))


@dataclass(frozen=True, kw_only=True)
class RandStainJitter:
    """Stain augmentation of a normalized batch: a random affine map of the channels in optical density space.

    Args:
        mean: the per-channel mean that was subtracted from images in [0, 1].
        std: the per-channel standard deviation by which they were divided.
        strength: the maximum relative change of the overall optical density. Per-channel changes are smaller.
    """

    mean: Sequence[float]
    std: Sequence[float]
    strength: float = 0.25

    def __call__(self, images: Tensor, generator: torch.Generator) -> Tensor:
        count, channels = images.shape[:2]
        mean = _reshape_for_broadcast(torch.tensor([self.mean]), images)
        std = _reshape_for_broadcast(torch.tensor([self.std]), images)
        overall_change = sample_uniform(generator, count, 1)
        channel_change = sample_uniform(generator, count, channels) / 2
        gain = 1 + self.strength * (overall_change + channel_change)
        mixing_matrix = gain.diag_embed() + self.strength / 4 * sample_uniform(generator, count, channels, channels)
        mixing_matrix = mixing_matrix.to(images.device, non_blocking=True)
        offset = _reshape_for_broadcast(self.strength / 5 * sample_uniform(generator, count, channels), images)

        # The log transmittance is the negative optical density, in which stains are additive.
        log_transmittance = torch.addcmul(mean, images, std).clamp_min_(_MIN_TRANSMITTANCE).log_()
        log_transmittance = (mixing_matrix @ log_transmittance.flatten(2)).view_as(images)
        transmittance = log_transmittance.sub_(offset).exp_().clamp_max_(1)
        return transmittance.sub_(mean).div_(std)


@dataclass(frozen=True, kw_only=True)
class RandColorJitter:
    """Randomly changes the sharpness, saturation, contrast and brightness of a batch of normalized 2D images.

    Args:
        strength: the maximum weight of the interpolation towards, or extrapolation from, a blurred, a grayscale and a
            constant image; also the maximum brightness offset. Each is a cubed uniform sample, so most are small.
    """

    strength: float = 0.9

    def __call__(self, images: Tensor, generator: torch.Generator) -> Tensor:
        weights = self.strength * sample_uniform(generator, len(images), 4) ** 3
        sharpness, saturation, contrast, brightness = _reshape_for_broadcast(weights, images).split(1, 1)
        images = images.lerp(avg_pool2d(images, 3, 1, 1, count_include_pad=False), sharpness)
        images = images.lerp(images.mean(1, keepdim=True), saturation)
        return images.lerp(images.mean((1, 2, 3), keepdim=True), contrast) + brightness


@dataclass(frozen=True, kw_only=True)
class RandIntensityJitter:
    """Randomly scales and shifts each channel of a batch of normalized images.

    Args:
        strength: the maximum relative change of scale, and the maximum offset.
    """

    strength: float = 0.2

    def __call__(self, images: Tensor, generator: torch.Generator) -> Tensor:
        count, channels = images.shape[:2]
        gain = _reshape_for_broadcast(self.strength * sample_uniform(generator, count, channels), images)
        offset = _reshape_for_broadcast(self.strength * sample_uniform(generator, count, channels), images)
        return images * (1 + gain) + offset


class RandStainJitterd(RandomizableTransform, MapTransform):
    """Dictionary version of :class:`RandStainJitter`, for ``(3 or 1, *spatial)`` brightfield images.

    The output has the type, dtype, value range and metadata of the input. All keys get the same random parameters.

    Args:
        keys: the keys of the images.
        prob: the probability of applying the transform.
        strength: the maximum relative change of the overall optical density.
        mean: for normalized input, the value that was subtracted: a scalar, or one value per channel.
        std: for normalized input, the value by which it was then divided.
        white_level: the value of white before normalization. By default it is inferred from each image's maximum:
            1, 255, or the maximum of a 10- to 16-bit range.
        allow_missing_keys: whether to skip keys that are not in the data.
    """

    def __init__(
        self,
        keys: KeysCollection,
        prob: float = 1.0,
        *,
        strength: float = 0.25,
        mean: Sequence[float] | float | None = None,
        std: Sequence[float] | float | None = None,
        white_level: float | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        MapTransform.__init__(self, keys, allow_missing_keys)
        RandomizableTransform.__init__(self, prob)
        if (mean is None) != (std is None):
            raise UserError(f"mean and std must be specified together; got mean={mean}, std={std}.")
        self.mean = np.array(0.0 if mean is None else mean, np.float32).reshape(-1)
        self.std = np.array(1.0 if std is None else std, np.float32).reshape(-1)
        if not (self.std > 0).all():
            raise UserError(f"std must be positive; got {std}.")
        if white_level is not None and not white_level > 0:
            raise UserError(f"white_level must be positive; got {white_level}.")
        self.strength = strength
        self.white_level = white_level
        self._is_normalized = mean is not None
        self._seed = 0

    def randomize(self, data: Any = None) -> None:
        super().randomize(None)
        self._seed = int(self.R.randint(_MAX_SEED))

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        output = dict(data)
        self.randomize()
        for key in self.key_iterator(output):
            if self._do_transform:
                image = self._apply_jitter(get_channel_first_array(data, key), describe_entry(data, key))
                output[key] = convert_like(image, data[key])
        return output

    def _apply_jitter(self, image: NDArray[Any], source: str) -> NDArray[Any]:
        channels = len(image)
        if channels not in (1, 3):
            raise UserError(f"{source}: has shape {image.shape}; expected 1 or 3 channels on the first axis.")
        if not {len(self.mean), len(self.std)} <= {1, channels}:
            raise UserError(
                f"{source}: has {channels} channels, but mean has {len(self.mean)} values and std has {len(self.std)}."
            )
        white_level = self.white_level or self._infer_white_level(image, source)
        jitter = RandStainJitter(
            mean=(self.mean / white_level).tolist(), std=(self.std / white_level).tolist(), strength=self.strength
        )
        batch = torch.from_numpy(image.astype(np.float32, order="C"))[None]
        result = jitter(batch, torch.Generator().manual_seed(self._seed))[0].numpy()
        if image.dtype.kind != "f":
            result = result.round()
        if not self._is_normalized:
            result = result.clip(0, white_level)  # removes the float32 rounding error at white
        return result.astype(image.dtype)

    def _infer_white_level(self, image: NDArray[Any], source: str) -> float:
        if image.dtype.kind != "f" and not self._is_normalized:
            return get_white_level(image)
        intensities = image.reshape(len(image), -1) * self.std[:, None] + self.mean[:, None]
        minimum = float(intensities.min())
        maximum = float(intensities.max())
        # Interpolation and noise move floating-point values slightly outside their nominal range.
        is_8_bit_range = UNIT_RANGE_LIMIT < maximum <= UNIT_RANGE_LIMIT * 255
        white_level = 255.0 if is_8_bit_range else get_white_level(intensities)
        lower_bound = 0.0 if UNIT_RANGE_LIMIT < maximum < _MAX_Z_SCORE else (1 - UNIT_RANGE_LIMIT) * white_level
        if minimum < lower_bound and not self._is_normalized:
            raise UserError(
                f"{source}: has values in [{minimum:g}, {maximum:g}]; expected [0, 1] or [0, 255]. "
                "Specify mean and std if it is normalized, or else white_level."
            )
        return white_level
