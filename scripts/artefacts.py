"""Synthetic artefacts and acquisition shifts for robustness.py. Nothing in evseg is trained or fitted on them.

A local artefact maps a uint8 ``(height, width, 3)`` image to the altered image and the mask of the altered pixels.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from skimage import data
from skimage.color import combine_stains, hed_from_rgb, rgb_from_hed, separate_stains
from skimage.transform import resize

Image = NDArray[Any]
Mask = NDArray[np.bool_]
LocalArtefact = Callable[[Image, np.random.Generator], tuple[Image, Mask]]

INK_COLORS = np.array([(30, 60, 170), (20, 130, 80), (45, 45, 50)]) / 255
PIGMENT_COLOR = np.array([70, 50, 30]) / 255
PHOTOGRAPHS = (data.astronaut, data.coffee, data.chelsea, data.rocket)


def to_uint8(image: Image) -> Image:
    return image.round().clip(0, 255).astype(np.uint8)


def sample_stripe(shape: tuple[int, ...], rng: np.random.Generator, width: tuple[float, float]) -> Mask:
    """Return a curved stripe through the central part of the image."""
    rows, columns = np.indices(shape[:2]) - (rng.uniform(0.3, 0.7, 2) * shape[:2])[:, None, None]
    angle = rng.uniform(0, np.pi)
    along = rows * np.cos(angle) + columns * np.sin(angle)
    across = columns * np.cos(angle) - rows * np.sin(angle)
    return np.abs(across - 25 * np.sin(along / rng.uniform(90, 200))) < rng.uniform(*width) / 2


def sample_disc(shape: tuple[int, ...], rng: np.random.Generator) -> Mask:
    rows, columns = np.indices(shape[:2]) - (rng.uniform(0.3, 0.7, 2) * shape[:2])[:, None, None]
    return np.hypot(rows, columns) < rng.uniform(0.17, 0.27) * min(shape[:2])


def blend_region(image: Image, altered: Image, mask: Mask) -> tuple[Image, Mask]:
    opacity = ndimage.gaussian_filter(mask.astype(np.float32), 1.5)[..., None]
    return to_uint8(image + opacity * (altered - image.astype(np.float32))), mask


def sample_photograph(shape: tuple[int, ...], rng: np.random.Generator) -> Image:
    """Return a random crop of one of scikit-image's sample photographs."""
    photograph = PHOTOGRAPHS[rng.integers(len(PHOTOGRAPHS))]()
    top, left = (rng.uniform(0, 0.25, 2) * photograph.shape[:2]).astype(int)
    return to_uint8(resize(photograph[top:, left:], shape[:2], preserve_range=True))


def add_pen_mark(image: Image, rng: np.random.Generator) -> tuple[Image, Mask]:
    """Translucent blue, green or black ink."""
    ink = INK_COLORS[rng.integers(len(INK_COLORS))]
    return blend_region(
        image, image * (1 + rng.uniform(0.7, 0.95) * (ink - 1)), sample_stripe(image.shape, rng, (50, 110))
    )


def add_fold(image: Image, rng: np.random.Generator) -> tuple[Image, Mask]:
    """A second, displaced layer of the same tissue, whose optical density adds to the first."""
    second_layer = np.roll(image[:, ::-1], rng.integers(30, 120, 2), (0, 1))
    return blend_region(image, image * (second_layer / 255), sample_stripe(image.shape, rng, (50, 110)))


def add_defocus(image: Image, rng: np.random.Generator) -> tuple[Image, Mask]:
    sigma = rng.uniform(4, 8)
    return blend_region(image, ndimage.gaussian_filter(image, (sigma, sigma, 0)), sample_disc(image.shape, rng))


def add_photograph(image: Image, rng: np.random.Generator) -> tuple[Image, Mask]:
    return blend_region(image, sample_photograph(image.shape, rng), sample_disc(image.shape, rng))


def add_air_bubble(image: Image, rng: np.random.Generator) -> tuple[Image, Mask]:
    """A dark rim around tissue that is paler and slightly out of focus."""
    mask = sample_disc(image.shape, rng)
    rim = np.exp(-ndimage.distance_transform_edt(mask) / rng.uniform(6, 12))[..., None]
    interior = 255 * (ndimage.gaussian_filter(image, (1.5, 1.5, 0)) / 255) ** rng.uniform(0.6, 0.8)
    return blend_region(image, interior * (1 - 0.85 * rim), mask)


def add_knife_chatter(image: Image, rng: np.random.Generator) -> tuple[Image, Mask]:
    """Parallel bands in which the section's thickness, and so its optical density, varies."""
    angle = rng.uniform(0, np.pi)
    position = np.tensordot([np.cos(angle), np.sin(angle)], np.indices(image.shape[:2]), 1)
    thickness = 1 + rng.uniform(0.6, 0.9) * np.sin(2 * np.pi * position / rng.uniform(14, 30))
    return blend_region(image, 255 * (image / 255) ** thickness[..., None], sample_disc(image.shape, rng))


def add_formalin_pigment(image: Image, rng: np.random.Generator) -> tuple[Image, Mask]:
    """Scattered dark brown granules, a few pixels wide."""
    field = ndimage.gaussian_filter(rng.normal(size=image.shape[:2]), rng.uniform(1.5, 2.5))
    opacity = ndimage.gaussian_filter((field > np.quantile(field, rng.uniform(0.8, 0.92))).astype(float), 0.7)
    return blend_region(image, image * (1 + opacity[..., None] * (PIGMENT_COLOR - 1)), sample_disc(image.shape, rng))


def add_residual_wax(image: Image, rng: np.random.Generator) -> tuple[Image, Mask]:
    """A patch that took up little haematoxylin, and less eosin, because its wax was not removed."""
    uptake = np.array([rng.uniform(0.1, 0.4), rng.uniform(0.5, 0.8), 1.0])
    altered = 255 * combine_stains(separate_stains(image, hed_from_rgb) * uptake, rgb_from_hed)
    return blend_region(image, altered, sample_disc(image.shape, rng))


LOCAL_ARTEFACTS: dict[str, LocalArtefact] = {
    "pen": add_pen_mark,
    "defocus": add_defocus,
    "photograph": add_photograph,
    "fold": add_fold,
    "air bubble": add_air_bubble,
    "knife chatter": add_knife_chatter,
    "formalin pigment": add_formalin_pigment,
    "residual wax": add_residual_wax,
}

GLOBAL_SHIFTS: dict[str, Callable[[Image, np.random.Generator], Image]] = {
    "stain": lambda image, rng: to_uint8(255 * (image / 255) ** (rng.uniform(0.7, 1.4) * rng.uniform(0.8, 1.25, 3))),
    "blur": lambda image, _: ndimage.gaussian_filter(image, (2, 2, 0)),
    "noise": lambda image, rng: to_uint8(image + rng.normal(0, 20, image.shape)),
    "fading": lambda image, _: to_uint8(255 * (image / 255) ** 0.5),
}


def sample_block(shape: tuple[int, ...], rng: np.random.Generator) -> Mask:
    """Return a box with about a third of the volume's extent along each axis."""
    size = (rng.uniform(0.3, 0.42, 3) * shape).astype(int)
    start = rng.integers(0, shape - size + 1)
    mask = np.zeros(shape, bool)
    mask[tuple(map(slice, start, start + size))] = True
    return mask


def add_signal_void(volume: Image, rng: np.random.Generator) -> tuple[Image, Mask]:
    mask = sample_block(volume.shape, rng)
    return np.where(mask, 0.05 * volume, volume), mask


def add_noise_block(volume: Image, rng: np.random.Generator) -> tuple[Image, Mask]:
    """Gaussian noise with the volume's own standard deviation."""
    mask = sample_block(volume.shape, rng)
    return np.where(mask, np.abs(volume + rng.normal(0, volume.std(), volume.shape)), volume), mask


def add_foreign_block(volume: Image, rng: np.random.Generator) -> tuple[Image, Mask]:
    """Slices of a photograph, with the volume's own mean and standard deviation."""
    mask = sample_block(volume.shape, rng)
    height, width, depth = volume.shape
    photograph = sample_photograph((2 * height + depth, 2 * width + depth), rng).mean(-1)
    foreign = np.stack([photograph[index:, index:][:height, :width] for index in range(depth)], -1)
    standardized = (foreign - foreign[mask].mean()) / foreign[mask].std()
    return np.where(mask, volume.mean() + volume.std() * standardized, volume), mask


VOLUME_ARTEFACTS: dict[str, LocalArtefact] = {
    "signal void": add_signal_void,
    "noise block": add_noise_block,
    "foreign block": add_foreign_block,
}
