"""Generates synthetic gland images in the GlaS layout, for running evseg without a download."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

_STROMA_COLOR = np.array((226, 160, 196))
_EPITHELIUM_COLOR = np.array((186, 118, 180))
_LUMEN_COLOR = np.array((244, 236, 244))
_NUCLEUS_COLOR = np.array((84, 52, 134))
_PLACEMENT_ATTEMPTS = 60
_LUMEN_RADIUS = 0.4
_NUCLEUS_FREE_RADIUS = 0.5
_NUCLEAR_RING_RADIUS = 0.72
_PATIENT_COUNT = 6


def generate_gland_image(
    rng: np.random.Generator, shape: tuple[int, int]
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return a ``(*shape, 3)`` RGB image of elliptical glands, a quarter with low contrast, and their instance ids."""

    def sample_smooth_noise(sigma: float) -> NDArray[np.float64]:
        noise = ndimage.gaussian_filter(rng.standard_normal(shape), sigma)
        return noise / noise.std()

    rows, columns = np.indices(shape) + 5 * np.stack([sample_smooth_noise(18), sample_smooth_noise(18)])
    min_radius = np.full(shape, np.inf)  # the normalized distance to the nearest gland center; 1 on its contour
    instances = np.zeros(shape, np.uint8)
    contrast_by_id = [0.0]
    for _ in range(_PLACEMENT_ATTEMPTS):
        angle = rng.uniform(0, np.pi)
        center_row, center_column = rng.uniform(0, shape)
        major_offset = (rows - center_row) * np.cos(angle) + (columns - center_column) * np.sin(angle)
        minor_offset = (columns - center_column) * np.cos(angle) - (rows - center_row) * np.sin(angle)
        radius = np.hypot(major_offset / rng.uniform(0.12, 0.24), minor_offset / rng.uniform(0.09, 0.14)) / min(shape)
        if not instances[radius < 1].any():
            instances[radius < 1] = len(contrast_by_id)
            min_radius = np.minimum(min_radius, radius)
            contrast_by_id.append(rng.choice([1.0, rng.uniform(0.15, 0.6)], p=[0.75, 0.25]))

    contrast = ndimage.gaussian_filter(np.array(contrast_by_id)[instances], 2)
    gland_color = np.where((min_radius < _LUMEN_RADIUS)[..., None], _LUMEN_COLOR, _EPITHELIUM_COLOR)
    image = _STROMA_COLOR + contrast[..., None] * (gland_color - _STROMA_COLOR)
    nucleus_threshold = 1.7 - 1.7 * contrast * (min_radius > _NUCLEAR_RING_RADIUS)
    is_nucleus = sample_smooth_noise(1.6) > nucleus_threshold + 2 * (min_radius < _NUCLEUS_FREE_RADIUS)
    image = np.where(is_nucleus[..., None], _NUCLEUS_COLOR, image)
    image = image + 9 * sample_smooth_noise(1)[..., None] + 7 * sample_smooth_noise(12)[..., None]
    channel_gain = rng.uniform(0.93, 1.05, 3)
    image = ndimage.gaussian_filter(image * channel_gain, (0.7, 0.7, 0))
    return image.clip(0, 255).astype(np.uint8), instances


def write_glands(output_dir: Path, *, train: int = 48, test: int = 8, shape: tuple[int, int] = (320, 448)) -> Path:
    """Write ``train_N``, ``testA_N`` and ``testB_N`` images with their ``_anno`` masks, and ``Grade.csv``."""
    output_dir.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    image_counts = {"train": train, "testA": test - test // 2, "testB": test // 2}
    names = [f"{prefix}_{index + 1}" for prefix, count in image_counts.items() for index in range(count)]
    for name in names:
        image, instances = generate_gland_image(rng, shape)
        Image.fromarray(image).save(output_dir / f"{name}.bmp")
        Image.fromarray(instances).save(output_dir / f"{name}_anno.bmp")
    rows = [f"{name},{index % _PATIENT_COUNT + 1}" for index, name in enumerate(names)]
    (output_dir / "Grade.csv").write_text("\n".join(["name,patient ID", *rows, ""]))
    return output_dir


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    write_glands(parser.parse_args().output_dir)
