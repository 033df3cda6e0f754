"""Plots MNIST models' predictions for a digit rotated from 0 to 180 degrees, and for out-of-distribution inputs."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.bundle import ConfigParser
from numpy.typing import NDArray
from scipy import ndimage
from skimage import draw

from evseg.bundle.load import read_step_configs
from evseg.data import read_mnist
from evseg.dirichlet import Opinion
from evseg.export.plots import create_figure
from evseg.plan import parse_plan
from evseg.transforms.preprocessing import normalize_uint8

ANGLES = np.arange(0, 181, 10)
IMAGE_SHAPE = (28, 28)
MIN_PLOTTED_PROBABILITY = 0.3
BAR_WIDTH = 0.4


def generate_ood_images() -> dict[str, NDArray[np.uint8]]:
    rows, columns = np.indices(IMAGE_SHAPE)
    patterns = {
        "blank": np.zeros(IMAGE_SHAPE),
        "noise": np.random.default_rng(0).random(IMAGE_SHAPE),
        "checkerboard": (rows // 4 + columns // 4) % 2,
        "cross": np.minimum(abs(rows - columns), abs(rows[::-1] - columns)) < 2,
        "triangle": draw.polygon2mask(IMAGE_SHAPE, [(4, 14), (23, 4), (23, 24)]),
    }
    return {name: (255 * pattern).astype(np.uint8) for name, pattern in patterns.items()}


@torch.no_grad()
def predict_opinion(bundle_root: Path, images: NDArray[np.uint8]) -> Opinion:
    """Return the calibrated opinion of ``(batch, height, width)`` images, as the bundle's inference computes it."""
    config = read_step_configs(bundle_root)["inference"] | {"bundle_root": bundle_root, "device": "cpu"}
    parser = ConfigParser(config)
    network = parser.get_parsed_content("novelty_network")
    calibration = parser.get_parsed_content("calibration")
    inputs = normalize_uint8(torch.from_numpy(images[:, None]), parse_plan(parser.get_parsed_content("plan")))
    return calibration(parser.get_parsed_content("head"), network(inputs))


def plot_rotations(axes: Any, bundle_root: Path, rotated_images: NDArray[np.uint8], digit: int) -> None:
    opinion = predict_opinion(bundle_root, rotated_images)
    is_plotted = opinion.probability.amax(0) > MIN_PLOTTED_PROBABILITY
    for class_index in is_plotted.nonzero()[:, 0].tolist():
        axes.plot(ANGLES, opinion.probability[:, class_index], label=f"P({class_index})")
    axes.plot(ANGLES, opinion.uncertainty[:, 0], "k--", label="uncertainty")
    axes.imshow(np.hstack(list(rotated_images[::2])), "gray", extent=(-10, 190, -0.27, -0.03), aspect="auto")
    axes.set(title=f"{bundle_root.name}: rotated digit {digit}", xlabel="degrees", ylim=(-0.27, 1.05))
    axes.legend(fontsize="small")


def plot_ood_predictions(axes: Any, bundle_root: Path) -> None:
    images = generate_ood_images()
    opinion = predict_opinion(bundle_root, np.stack(list(images.values())))
    positions = np.arange(len(images))
    axes.bar(positions - BAR_WIDTH / 2, opinion.confidence[:, 0], BAR_WIDTH, label="confidence")
    axes.bar(positions + BAR_WIDTH / 2, opinion.uncertainty[:, 0], BAR_WIDTH, color="k", label="uncertainty")
    title = f"{bundle_root.name}: out-of-distribution inputs"
    axes.set(title=title, xticks=positions, xticklabels=list(images), ylim=(0, 1.05))
    axes.legend(fontsize="small")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset_dir", type=Path, help="the MNIST directory")
    parser.add_argument("bundles", type=Path, nargs="+", help="bundles trained on MNIST, such as softmax and mpc")
    parser.add_argument("--digit", type=int, default=1, help="the class of the rotated image")
    parser.add_argument("--output", type=Path, default=Path("rotated_digit.png"), help="the path of the plot")
    arguments = parser.parse_args()
    test_set = read_mnist(arguments.dataset_dir).select_role("test")
    image = test_set.images[test_set.labels == arguments.digit][0, 0]
    rotated_images = np.stack([ndimage.rotate(image, angle, reshape=False, order=1) for angle in ANGLES])

    with create_figure(arguments.output, len(arguments.bundles), 2, (6.0, 3.2)) as axes:
        for row, bundle_root in enumerate(arguments.bundles):
            plot_rotations(axes[2 * row], bundle_root, rotated_images, arguments.digit)
            plot_ood_predictions(axes[2 * row + 1], bundle_root)
    print(arguments.output)


if __name__ == "__main__":
    main()
