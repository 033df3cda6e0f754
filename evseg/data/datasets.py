"""Labelled cases, preprocessed once and cached on the device."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from evseg.data.cases import Case, read_case_mask, read_labeled_case, read_roi
from evseg.data.decode_cache import decode_cache
from evseg.data.description import read_dataset_description
from evseg.data.image_sets import ImageSet
from evseg.data.manifest import ROLES
from evseg.data.split import USED_ROLES, Split
from evseg.data.statistics import CaseStatistics
from evseg.io.geometry import to_canonical
from evseg.io.mask_encoding import infer_evaluation_encoding
from evseg.io.mask_kinds import MaskStatistics
from evseg.io.masks import decode_label
from evseg.io.volumes import apply_nrrd_orientation
from evseg.plan import MaskEncoding, PlanLike, parse_plan
from evseg.transforms.instances import compute_core_target, label_components
from evseg.utils.errors import UserError, raise_user_errors
from evseg.utils.labels import IGNORE_INDEX
from evseg.utils.logging import create_progress_bar
from evseg.utils.parallel import map_or_raise, map_with_errors

_LOCATIONS_PER_CLASS = 256


@dataclass(frozen=True)
class Sample:
    """
    Attributes:
        case: the source files.
        image: the preprocessed ``(channel, *spatial)`` image.
        targets: one channel for each of the dataset's ``target_keys``, at the file's resolution. It is float32, so
            that ``grid_sample`` needs no copy.
        class_locations: for each foreground class that is present, some of its coordinates in [-1, 1].
        spacing: the size of a pixel of ``targets`` in millimetres, if it is known.
        inverse: maps logits to the grid of ``targets``, if the preprocessing is more than a resampling.
    """

    case: Case
    image: Tensor
    targets: Tensor
    class_locations: tuple[Tensor, ...] = ()
    spacing: tuple[float, ...] | None = None
    inverse: Callable[[Tensor], Tensor] | None = None


def _sample_class_locations(classes: NDArray[Any]) -> tuple[Tensor, ...]:
    locations = []
    for value, box in enumerate(ndimage.find_objects(classes), 1):
        if box is None:
            continue
        is_class = classes[box] == value
        indices = np.flatnonzero(is_class)
        indices = indices[:: max(1, len(indices) // _LOCATIONS_PER_CLASS)]
        coordinates = np.stack(np.unravel_index(indices, is_class.shape), 1) + [axis.start for axis in box]
        locations.append(torch.from_numpy((2 * coordinates + 1) / classes.shape - 1).float())
    return tuple(locations)


def resolve_mask_encoding(
    *,
    split: Split,
    plan: PlanLike,
    dataset_dir: Path | str,
    mask_kind: str | None = None,
    ignore_value: int | None = None,
    statistics: Sequence[CaseStatistics] | None = None,
) -> MaskEncoding:
    """Return the encoding that maps the masks of ``split`` to the classes of a model with a fixed ``plan``.

    An unreadable mask is skipped here, so that :class:`CachedCaseDataset` reports it with the other invalid files.
    The masks are not read again if their ``statistics`` are passed.
    """
    if statistics is None:
        labels = [(case.label, case) for case in split.get_cases(ROLES) if case.label and not case.problem]
        results = map_with_errors(lambda item: MaskStatistics.from_mask(item[0], read_case_mask(item[1])), labels)
        masks = [result for _, result in results if isinstance(result, MaskStatistics)]
    else:
        masks = [item.mask for item in statistics]
    if not masks:
        return parse_plan(plan).masks
    declared = read_dataset_description(dataset_dir).class_names
    return infer_evaluation_encoding(masks, parse_plan(plan), mask_kind, ignore_value, declared)


class CachedCaseDataset:
    """Reads and validates all cases at construction. Cases past the cache limit are memory-mapped from a scratch file.

    Args:
        split: the cases.
        preprocessing: transform applied to each case's ``image`` before it is cached.
        plan: provides the mask encoding.
        mask_encoding: replaces that of the plan; see :func:`resolve_mask_encoding`.
        roles: the roles of ``split`` to load.
        device: where the cache is held.
        cache_gb: size limit of the cache.
        scratch_directory: where the anonymous scratch file is created.
        instances: add the target ``instances``, the object numbers.
        cores: add the target ``cores``, from :func:`compute_core_target` with the plan's ``core_margin``.
        core_margin: implies ``cores``. The margin in the files' pixels, for a plan that has none.
    """

    def __init__(
        self,
        *,
        split: Split,
        preprocessing: Callable[[dict[str, Any]], Any],
        plan: PlanLike,
        mask_encoding: MaskEncoding | None = None,
        roles: Sequence[str] = USED_ROLES,
        device: torch.device | str = "cpu",
        cache_gb: float = 4.0,
        scratch_directory: Path | str | None = None,
        instances: bool = False,
        cores: bool = False,
        core_margin: int | None = None,
    ) -> None:
        self.preprocessing = preprocessing
        self.plan = parse_plan(plan)
        self.mask_encoding = mask_encoding or self.plan.masks
        self.device = device
        self.core_margin = core_margin
        if cores and not (core_margin or self.plan.core_margin):
            raise UserError("plan::instances=true requires plan::core_margin, with a margin in pixels for each axis.")
        self.target_keys = ["label", *["instances"] * bool(instances), *["cores"] * bool(cores or core_margin)]
        self._scratch_directory = scratch_directory
        self._scratch_file: IO[bytes] | None = None
        self._scratch_offsets: dict[str, int] = {}
        self._samples: dict[str, Sample] = {}
        cases = split.get_cases(roles)
        free_bytes = cache_gb * 2**30
        for sample in create_progress_bar(map_or_raise(self._load_sample, cases), "Reading", len(cases)):
            free_bytes -= sample.image.nbytes + sample.targets.nbytes
            if free_bytes < 0:
                self._scratch_offsets[sample.case.name] = self._write_to_scratch(sample)
            storage = "meta" if free_bytes < 0 else device
            self._samples[sample.case.name] = replace(
                sample, image=sample.image.to(storage), targets=sample.targets.to(storage)
            )
        decode_cache.clear()
        self.has_spacing = all(sample.spacing for sample in self._samples.values())

    def _load_sample(self, case: Case) -> Sample:
        scan, mask = read_labeled_case(case)
        with raise_user_errors():
            data = self.preprocessing({"image": scan, "image_source": case.images[0], "image_paths": case.images})
        image = data["image"].as_subclass(Tensor)
        assert case.label is not None
        oriented_scan = apply_nrrd_orientation(scan, self.plan)
        classes, instances = decode_label(mask, self.mask_encoding, self.plan.class_names, case.label, oriented_scan)
        if case.roi is not None:
            is_inside = to_canonical(read_roi(case.roi, scan, case.images[0]), oriented_scan)[0]
            classes = np.where(is_inside, classes, IGNORE_INDEX)
            instances = None if instances is None else instances * is_inside
        targets: dict[str, Any] = {"label": classes}
        if len(self.target_keys) > 1:
            targets["instances"] = label_components(classes) if instances is None else instances
        if "cores" in self.target_keys:
            margin: Any = self.core_margin
            if self.plan.core_margin:
                margin = (np.divide(classes.shape, image.shape[1:]) * self.plan.core_margin).round().astype(int)
            targets["cores"] = compute_core_target(targets["instances"], margin)
        stacked = np.array([targets[key] for key in self.target_keys], np.float32, order="C")
        return Sample(
            case,
            image,
            torch.from_numpy(stacked),
            _sample_class_locations(classes),
            data.get("image_spacing"),
            data.get("image_inverse"),
        )

    def _write_to_scratch(self, sample: Sample) -> int:
        try:
            if self._scratch_file is None:
                if self._scratch_directory is not None:
                    Path(self._scratch_directory).mkdir(parents=True, exist_ok=True)
                self._scratch_file = tempfile.TemporaryFile(dir=self._scratch_directory)  # noqa: SIM115
            offset = self._scratch_file.seek(0, 2)
            self._scratch_file.writelines(tensor.contiguous().numpy().data for tensor in (sample.image, sample.targets))
            self._scratch_file.flush()
        except OSError as error:
            raise UserError(
                f"output_dir: cannot store the cases that exceed cache_gb ({error.strerror}). Free disk space."
            ) from error
        return offset

    def __getitem__(self, name: str) -> Sample:
        sample = self._samples[name]
        if name not in self._scratch_offsets:
            return sample
        assert self._scratch_file is not None
        sizes = [sample.image.numel(), sample.targets.numel()]
        mapped = np.memmap(self._scratch_file, np.float32, "c", self._scratch_offsets[name], (sum(sizes),))
        image, targets = torch.from_numpy(mapped).to(self.device).split(sizes)
        return replace(sample, image=image.view(sample.image.shape), targets=targets.view(sample.targets.shape))

    def get_subset(self, cases: Sequence[Case]) -> CaseSubset:
        return CaseSubset(self, cases)


class CaseSubset:
    """Some of the cases of a :class:`CachedCaseDataset`, indexed by position."""

    def __init__(self, dataset: CachedCaseDataset, cases: Sequence[Case]) -> None:
        self.dataset = dataset
        self.cases = cases
        self.target_keys = dataset.target_keys

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, index: int) -> Sample:
        return self.dataset[self.cases[index].name]

    def __iter__(self) -> Iterator[Sample]:
        return (self.dataset[case.name] for case in self.cases)


def select_subset(data: CachedCaseDataset | ImageSet, *, split: Split, roles: Sequence[str]) -> CaseSubset | ImageSet:
    """Return the cases of ``data`` that have one of ``roles`` in ``split``."""
    return data.get_subset(split.get_cases(roles))
