"""Generates a classification dataset of 100 separable classes: each is a random colour pattern, with added noise."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

_CLASS_COUNT = 100
_IMAGE_COUNTS = {"train": 50, "test": 30}
_PATTERN_SIZE = 4
_CELL_SIZE = 8
_PATTERN_STD = 7
_NOISE_STD = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, help="a new directory")
    output_directory = parser.parse_args().output_directory
    generator = np.random.default_rng(0)
    for class_index in range(_CLASS_COUNT):
        pattern = generator.normal(128, _PATTERN_STD, (_PATTERN_SIZE, _PATTERN_SIZE, 3))
        mean_image = pattern.repeat(_CELL_SIZE, 0).repeat(_CELL_SIZE, 1)
        for split, image_count in _IMAGE_COUNTS.items():
            class_directory = output_directory / split / f"{class_index:02d}"
            class_directory.mkdir(parents=True)
            for image_index in range(image_count):
                pixels = generator.normal(mean_image, _NOISE_STD).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(class_directory / f"{image_index:02d}.png")


if __name__ == "__main__":
    main()
