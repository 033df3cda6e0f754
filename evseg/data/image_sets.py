"""Small labelled images held in one array, for classification."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evseg.data.cases import SPLIT_NAMES, Case, list_image_files, make_unique_names
from evseg.data.fingerprints import compute_fingerprints, hash_arrays
from evseg.data.structures import find_laterality_reason, find_mirrored_templates
from evseg.io.reader import read_scan
from evseg.io.scan import resolve_undeclared_axis
from evseg.plan import Decision, Plan, PlanLike, merge_decisions, parse_plan
from evseg.transforms.channels import PixelRange, infer_white_level
from evseg.transforms.preprocessing import resize_to_uint8
from evseg.utils.config_text import unescape_config_text
from evseg.utils.errors import UserError
from evseg.utils.parallel import map_or_raise

_STATISTICS_SAMPLE_SIZE = 2000
_MIN_STD = 0.01


class HighDepthFile(NamedTuple):
    """An image file that is not 8-bit. ``fingerprint`` does not depend on a plan's white level."""

    path: Path
    pixel_range: PixelRange
    fingerprint: str


@dataclass(frozen=True)
class ImageSet:
    """
    Attributes:
        images: ``(n, channel, height, width)`` in uint8.
        labels: indices into ``classes``.
        names: a unique name for each image.
        roles: ``train``, ``validation`` or ``test`` for each image, as the layout declares.
        classes: the class names.
        high_depth_files: by name, the images that :func:`apply_white_level` reads again.
    """

    images: NDArray[np.uint8]
    labels: NDArray[np.int64]
    names: NDArray[np.str_]
    roles: NDArray[np.str_]
    classes: list[str]
    high_depth_files: Mapping[str, HighDepthFile] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.labels)

    def _select_images(self, mask: NDArray[Any] | slice) -> ImageSet:
        return replace(
            self, images=self.images[mask], labels=self.labels[mask], names=self.names[mask], roles=self.roles[mask]
        )

    def select_role(self, role: str) -> ImageSet:
        return self._select_images(self.roles == role)

    def get_subset(self, cases: Sequence[Case]) -> ImageSet:
        """Return the given cases' images, in this set's order."""
        return self._select_images(np.isin(self.names, [case.name for case in cases]))


def list_image_cases(images: ImageSet) -> list[Case]:
    """Return a case for each image, with its fingerprint and class, for :func:`split_cases`."""
    columns = (images.names.tolist(), images.images, images.roles.tolist(), images.labels.tolist())
    fingerprints = {name: file.fingerprint for name, file in images.high_depth_files.items()}
    return [
        Case(
            name,
            (),
            split=role,
            fingerprint=fingerprints.get(name) or hash_arrays([image]),
            class_index=label,
            class_names=(images.classes[label],),
        )
        for name, image, role, label in zip(*columns, strict=True)
    ]


def add_label_noise(images: ImageSet, *, fraction: float, seed: int = 0) -> ImageSet:
    """Give a random ``fraction`` of the images a label that is drawn uniformly from the other classes."""
    generator = np.random.default_rng(seed)
    indices = generator.choice(len(images), round(fraction * len(images)), replace=False)
    class_count = len(images.classes)
    labels = images.labels.copy()
    labels[indices] = (labels[indices] + generator.integers(1, class_count, len(indices))) % class_count
    return replace(images, labels=labels)


def count_classes(images: ImageSet, *, enabled: bool = True) -> list[int] | None:
    """Return the number of images of each class, or None if not ``enabled``."""
    return np.bincount(images.labels, minlength=len(images.classes)).tolist() if enabled else None


def read_resized_image(
    path: Path, channels: int, size: Sequence[int], white_level: float | None = None
) -> tuple[NDArray[np.uint8], PixelRange]:
    """Return the result of :func:`resize_to_uint8` for a file, and the range of its original pixels."""
    pixels = resolve_undeclared_axis(read_scan([path]), 2).pixels
    return resize_to_uint8(pixels, channels, size, path, white_level), PixelRange.from_pixels(pixels)


def _check_one_class_per_image(paths: Sequence[Path], images: Sequence[NDArray[Any]], labels: Sequence[int]) -> None:
    """Files whose resized ``images`` are equal are compared at their full size."""
    indices_by_image = defaultdict(list)
    for index, image in enumerate(images):
        indices_by_image[hash_arrays([image])].append(index)
    first_indices: dict[str, int] = {}
    problems = []
    for indices in indices_by_image.values():
        for index in indices if len({labels[index] for index in indices}) > 1 else ():
            first_index = first_indices.setdefault(
                compute_fingerprints(Case("", (paths[index],))).get_image_key(), index
            )
            if labels[first_index] != labels[index]:
                problems.append(
                    f"{paths[index]}: is the same image as {paths[first_index]}, in another class. Remove one."
                )
    if problems:
        raise UserError(*problems)


def read_class_directories(dataset_dir: Path | str, *, size: int = 64) -> ImageSet:
    """Read ``<class>/image``, or ``train/<class>/image`` with optional ``val/`` and ``test/``."""
    root = Path(dataset_dir)
    paths = list_image_files(root)
    parents = [path.relative_to(root).parts[:-1] for path in paths]
    top_level_names = {parts[0].lower() for parts in parents if parts}
    # A single directory named "train" may be a class. Next to "test", or with subdirectories, it is a split.
    has_splits = len(top_level_names & SPLIT_NAMES.keys()) > 1 or any(
        parts[1:] and parts[0].lower() in SPLIT_NAMES for parts in parents
    )
    class_depth = int(has_splits)
    unclassified = [
        path
        for path, parts in zip(paths, parents, strict=True)
        if len(parts) <= class_depth or (has_splits and parts[0].lower() not in SPLIT_NAMES)
    ]
    if unclassified or not paths:
        cause = f"{unclassified[0]} is not in a class directory" if unclassified else f"{root} contains no images"
        raise UserError(f"dataset_dir: {cause}. Create a directory for each class, or use --benchmark.")
    names = make_unique_names(paths, root)
    images, ranges = zip(*map_or_raise(lambda path: read_resized_image(path, 3, (size, size)), paths), strict=True)
    high_depth_files = {
        name: HighDepthFile(path, pixel_range, hash_arrays([image]))
        for name, path, image, pixel_range in zip(names, paths, images, ranges, strict=True)
        if pixel_range.dtype != np.uint8
    }
    classes, labels = np.unique([unescape_config_text(parts[class_depth]) for parts in parents], return_inverse=True)
    _check_one_class_per_image(paths, images, labels.tolist())
    roles = [SPLIT_NAMES[parts[0].lower()] if has_splits else "train" for parts in parents]
    return ImageSet(np.stack(images), labels, np.array(names), np.array(roles), classes.tolist(), high_depth_files)


def _rescale_images(images: ImageSet, white_level: float | None) -> ImageSet:
    files = {
        index: file
        for index, name in enumerate(images.names.tolist() if images.high_depth_files else ())
        if (file := images.high_depth_files.get(name))
        and file.pixel_range.get_white_level(white_level) != file.pixel_range.get_white_level(None)
    }
    if not files:
        return images
    pixels = images.images.copy()
    channels, *size = pixels.shape[1:]
    results = map_or_raise(lambda file: read_resized_image(file.path, channels, size, white_level), [*files.values()])
    pixels[list(files)] = [image for image, _ in results]
    return replace(images, images=pixels)


def apply_white_level(images: ImageSet, *, plan: PlanLike) -> ImageSet:
    """Scale the images that are not 8-bit by the plan's ``white_level``, instead of each by its own range."""
    return _rescale_images(images, parse_plan(plan).white_level)


def align_classes(images: ImageSet, *, plan: PlanLike) -> ImageSet:
    """Renumber the labels to the class order of a trained model, and apply its white level."""
    class_names = parse_plan(plan).class_names
    if unknown := [name for name in images.classes if name not in class_names]:
        raise UserError(f"dataset_dir: class {unknown[0]!r} is not one of the model's: {', '.join(class_names)}.")
    indices = np.array([class_names.index(name) for name in images.classes])
    return apply_white_level(replace(images, labels=indices[images.labels], classes=class_names), plan=plan)


def create_classification_plan(images: ImageSet, **overrides: Any) -> Plan:
    """Derive a classifier's plan from its training images. ``overrides`` replace fields of the result."""
    if len(images.classes) < 2:
        raise UserError(f"dataset_dir: {images.classes[0]!r} is the only class. Create a directory for each class.")
    files = [file for name in images.names.tolist() if (file := images.high_depth_files.get(name))]
    white_level = overrides.get("white_level", infer_white_level([file.pixel_range for file in files]))
    subset = _rescale_images(
        images._select_images(np.s_[:: max(1, len(images) // _STATISTICS_SAMPLE_SIZE)]), white_level
    )
    sample = subset.images / 255
    templates = {images.classes[label]: sample[subset.labels == label].mean((0, 1)) for label in set(subset.labels)}
    asymmetry = find_laterality_reason(images.classes) or find_mirrored_templates(templates, axes=(-1,))
    fields = {
        "task": "classification",
        "architecture": "convnet",
        "channels": sample.shape[1],
        "patch": list(sample.shape[2:]),
        "class_names": images.classes,
        "class_values": list(range(len(images.classes))),
        "mean": sample.mean((0, 2, 3)).round(4).tolist(),
        "std": sample.std((0, 2, 3)).clip(_MIN_STD).round(4).tolist(),
    }
    decisions = [
        Decision(fields),
        Decision({"white_level": white_level}, "guessed: the range of the training images" if files else None),
        Decision(
            {"mirror": not asymmetry}, f"guessed for the default augmentations: {asymmetry or 'no class has a side'}"
        ),
    ]
    return merge_decisions(decisions, overrides)
