"""The GlaS gland segmentation dataset (Sirinukunwattana et al., 2017) as a MONAI dataset."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from monai.data import CacheDataset
from monai.transforms import LoadImaged

from evseg.data.cases import Case, list_files
from evseg.data.layouts import find_glas_cases
from evseg.utils.errors import UserError, check_choice

SECTIONS = ("training", "validation", "test")


class GlasDataset(CacheDataset):
    """Passes ``{"image": path, "label": path}`` through ``transform``, like MONAI's ``DecathlonDataset``.

    The labels are instance masks; ``DecodeMaskd`` converts them to class indices. The validation section is
    independent of a bundle's ``split.json``, so score the pretrained gland model on the test section only.

    Args:
        root_dir: a directory that contains the extracted GlaS files, at any depth. Nothing is downloaded.
        section: ``training`` or ``validation``, which partition the ``train_*`` images; or ``test``, which is
            ``testA_*`` and ``testB_*``, with their labels.
        transform: the default loads both files with ``LoadImaged``. With None, the items are the paths.
        seed: the seed of the partition. Use the same ``seed`` and ``val_frac`` for both of its sections.
        val_frac: the fraction of the ``train_*`` images in the validation section.
        cache_num: the maximum number of cached items.
        cache_rate: the maximum fraction of cached items.
        num_workers: the number of threads that fill the cache.
        progress: whether to show a progress bar while the cache is filled.
    """

    def __init__(
        self,
        root_dir: Path | str,
        section: str,
        transform: Sequence[Callable[..., Any]] | Callable[..., Any] | None = (),
        *,
        seed: int = 0,
        val_frac: float = 0.2,
        cache_num: int = sys.maxsize,
        cache_rate: float = 1.0,
        num_workers: int = 1,
        progress: bool = True,
    ) -> None:
        check_choice("section", section, SECTIONS)
        if not 0 <= val_frac <= 1:
            raise UserError(f"val_frac must be in [0, 1]; got {val_frac}.")
        self.section = section
        cases = _find_split_cases(Path(root_dir), "test" if section == "test" else "train")
        if section != "test":
            shuffled_indices = np.random.RandomState(seed).permutation(len(cases))
            validation_indices, training_indices = np.split(shuffled_indices, [int(len(cases) * val_frac)])
            indices = training_indices if section == "training" else validation_indices
            cases = [cases[index] for index in sorted(indices)]
        super().__init__(
            data=[{"image": str(case.images[0]), "label": str(case.label)} for case in cases],
            transform=LoadImaged(["image", "label"]) if transform == () else transform,
            cache_num=cache_num,
            cache_rate=cache_rate,
            num_workers=num_workers,
            progress=progress,
        )


def _find_split_cases(root: Path, split: str) -> list[Case]:
    if not root.is_dir():
        raise UserError(f"root_dir: {root} is not a directory. Specify the directory that contains the GlaS files.")
    cases = [case for case in find_glas_cases(list_files(root)) if case.split == split]
    if not cases:
        example = "testA_1" if split == "test" else "train_1"
        raise UserError(f"root_dir: {root} contains no GlaS {split} files, such as {example}_anno.bmp.")
    problems = [case.problem for case in cases if case.problem]
    if problems:
        raise UserError(*problems)
    return cases
