"""Data loaders that yield whole batches of plain tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose
from torch import Tensor

from evseg.data.cases import Case
from evseg.data.datasets import CaseSubset, Sample
from evseg.data.image_sets import ImageSet
from evseg.plan import PlanLike, parse_plan
from evseg.transforms.outliers import scramble_images
from evseg.transforms.preprocessing import LoadScand, normalize_uint8
from evseg.transforms.random import Augmentation, sample_uniform
from evseg.transforms.spatial import RandAffineElasticGrid, sample_patch
from evseg.utils import distributed
from evseg.utils.errors import UserError, raise_user_errors
from evseg.utils.labels import IGNORE_INDEX
from evseg.utils.logging import create_progress_bar
from evseg.utils.parallel import map_with_errors

Batch = dict[str, Any]

_MIN_CENTER_RANGE = 0.1


class SeededLoader:
    """Training batches of one shape that depend only on the seed, the epoch and the rank, so resuming is exact."""

    def __init__(self, *, step_count: int, seed: int, augmentations: Sequence[Augmentation]) -> None:
        self.step_count = step_count
        self.seed = seed
        self.augmentations = augmentations
        self.epoch = 0

    def __len__(self) -> int:
        return self.step_count

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def create_generator(self, epoch: int, stream: int) -> torch.Generator:
        entropy = np.random.SeedSequence([self.seed, epoch, stream])
        return torch.Generator().manual_seed(int(entropy.generate_state(1)[0]))

    def sample_batches(self, generator: torch.Generator) -> Iterator[Batch]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Batch]:
        generator = self.create_generator(self.epoch, 1 + distributed.get_rank())
        for batch in self.sample_batches(generator):
            for augment in self.augmentations:
                batch["image"] = augment(batch["image"], generator)
            yield batch


class RandomPatchLoader(SeededLoader):
    """Random patches: ``image`` is ``(batch, channel, *patch)``, and each target ``(batch, 1, *patch)``.

    Args:
        dataset: the training cases.
        plan: provides ``patch``, ``batch_size`` (over all ranks), ``foreground`` and ``slice_axis``.
        steps_per_epoch: batches in an epoch.
        seed: with the epoch, determines every random choice.
        spatial_augmentation: samples each patch's geometry.
        augmentations: applied to each batch of images, on their device.
    """

    def __init__(
        self,
        *,
        dataset: CaseSubset,
        plan: PlanLike,
        steps_per_epoch: int,
        seed: int = 0,
        spatial_augmentation: RandAffineElasticGrid | None = None,
        augmentations: Sequence[Augmentation] = (),
    ) -> None:
        super().__init__(step_count=steps_per_epoch, seed=seed, augmentations=augmentations)
        self.dataset = dataset
        self.plan = parse_plan(plan)
        self.patch = tuple(size for axis, size in enumerate(self.plan.patch) if axis != self.plan.slice_axis)
        self.spatial_augmentation = spatial_augmentation or RandAffineElasticGrid()
        self.batch_size = math.ceil(self.plan.batch_size / distributed.get_world_size())

    def _sample_slice(self, sample: Sample, axis: int, generator: torch.Generator) -> tuple[Sample, Tensor]:
        """Return one slice of a volume as a 2D sample, and a patch centre in it."""
        center = self._sample_center(sample, generator)
        slice_count = sample.image.shape[1 + axis]
        index = min(int((center[axis] + 1) / 2 * slice_count), slice_count - 1)
        image, targets = (tensor.select(1 + axis, index) for tensor in (sample.image, sample.targets))
        return replace(sample, image=image, targets=targets), center[torch.arange(3) != axis]

    def _sample_center(self, sample: Sample, generator: torch.Generator) -> Tensor:
        """Return a patch centre in [-1, 1] along each axis. A patch may overhang an edge by a quarter of its size."""
        shape = torch.tensor(sample.image.shape[1:])
        limit = (1 - torch.tensor(self.plan.patch) / (2 * shape)).clamp_min(_MIN_CENTER_RANGE)
        if self.plan.slice_axis is not None:
            limit[self.plan.slice_axis] = 1
        center = limit * sample_uniform(generator, len(shape))
        if sample.class_locations and torch.rand((), generator=generator) < self.plan.foreground:
            locations = sample.class_locations[int(torch.randint(len(sample.class_locations), (), generator=generator))]
            center = locations[int(torch.randint(len(locations), (), generator=generator))].clamp(-limit, limit)
        return center

    def _sample_batch(self, samples: Sequence[Sample], generator: torch.Generator) -> Batch:
        axis = self.plan.slice_axis
        centers: Iterable[Tensor] = map(partial(self._sample_center, generator=generator), samples)
        if axis is not None:
            samples, centers = zip(*(self._sample_slice(sample, axis, generator) for sample in samples), strict=True)
        grids = self.spatial_augmentation.sample_grids(
            torch.tensor([sample.image.shape[1:] for sample in samples]),
            self.patch,
            lambda: torch.stack(list(centers)),
            generator,
            samples[0].image.device,
        )
        # Linear interpolation blurs, so images would be sharper at inference than in training.
        mode = "bicubic" if len(self.patch) == 2 else "bilinear"
        pairs = list(zip(samples, grids.split(1), strict=True))
        images = torch.cat([sample_patch(sample.image, grid, mode) for sample, grid in pairs])
        targets = torch.cat([sample_patch(sample.targets, grid, "nearest") for sample, grid in pairs]).long()
        if axis is not None:
            images, targets = images.unsqueeze(2 + axis), targets.unsqueeze(2 + axis)
        return {"image": images, **dict(zip(self.dataset.target_keys, targets.split(1, 1), strict=True))}

    def sample_batches(self, generator: torch.Generator) -> Iterator[Batch]:
        pass_count = math.ceil(len(self) * self.batch_size / len(self.dataset))
        order = torch.cat([torch.randperm(len(self.dataset), generator=generator) for _ in range(pass_count)])
        for indices in order.split(self.batch_size)[: len(self)]:
            yield self._sample_batch([self.dataset[index] for index in indices.tolist()], generator)


class ShuffledImageLoader(SeededLoader):
    """One pass per epoch over a classification set that is held on the device.

    Args:
        dataset: the training images.
        plan: provides ``mean`` and ``std``.
        batch_size: over all ranks.
        device: where the images are held.
        seed: with the epoch, determines every random choice.
        augmentations: applied to each batch of images.
        outliers: scrambled images added to each batch for :class:`OutlierLoss`, as a fraction of ``batch_size``.
        steps_per_epoch: if given, an epoch is this many batches, and continues the pass of the previous epoch.
    """

    def __init__(
        self,
        *,
        dataset: ImageSet,
        plan: PlanLike,
        batch_size: int,
        device: torch.device | str = "cpu",
        seed: int = 0,
        augmentations: Sequence[Augmentation] = (),
        outliers: float = 0.0,
        steps_per_epoch: int | None = None,
    ) -> None:
        self.batch_size = max(min(batch_size, len(dataset)), 2 * distributed.get_world_size())
        step_count = steps_per_epoch or math.ceil(len(dataset) / self.batch_size)
        super().__init__(step_count=step_count, seed=seed, augmentations=augmentations)
        self.images = torch.from_numpy(dataset.images).to(device)
        self.labels = torch.from_numpy(dataset.labels).to(device)
        self.plan = parse_plan(plan)
        self.outliers = outliers
        self.steps_per_epoch = steps_per_epoch

    def _shuffle_indices(self, pass_number: int) -> Tensor:
        return torch.randperm(len(self.labels), generator=self.create_generator(pass_number, 0))

    def _select_epoch_indices(self) -> Tensor:
        image_count = len(self.labels)
        sample_count = len(self) * self.batch_size
        if not self.steps_per_epoch:
            return self._shuffle_indices(self.epoch)[torch.arange(sample_count) % image_count]
        completed_passes, start = divmod(max(self.epoch - 1, 0) * sample_count, image_count)
        pass_count = math.ceil((start + sample_count) / image_count)
        order = torch.cat([self._shuffle_indices(completed_passes + 1 + index) for index in range(pass_count)])
        return order[start : start + sample_count]

    def sample_batches(self, generator: torch.Generator) -> Iterator[Batch]:
        for indices in self._select_epoch_indices().to(self.labels.device).split(self.batch_size):
            local_indices = indices[distributed.get_rank() :: distributed.get_world_size()]
            image = normalize_uint8(self.images[local_indices], self.plan)
            label = self.labels[local_indices, None]
            if outlier_count := math.ceil(self.outliers * len(local_indices)):
                image = torch.cat([image, scramble_images(image[:outlier_count], generator)])
                label = torch.cat([label, torch.full_like(label[:outlier_count], IGNORE_INDEX)])
            yield {"image": image, "label": label}


class FullImageLoader:
    """This rank's shard of a dataset, without augmentation, for validation, calibration and evaluation.

    Args:
        dataset: segmentation cases, which are loaded one at a time; classification images; or unlabelled uint8 images.
        plan: provides ``mean`` and ``std`` for classification images.
        batch_size: for classification images.
        shuffle: use a fixed random order, so that the first batches, which reward a controller, contain every class.
    """

    def __init__(
        self,
        *,
        dataset: CaseSubset | ImageSet | np.ndarray,
        plan: PlanLike,
        batch_size: int = 256,
        shuffle: bool = False,
    ) -> None:
        self.dataset = dataset
        self.plan = parse_plan(plan)
        order = np.random.default_rng(0).permutation(len(dataset)) if shuffle else np.arange(len(dataset))
        batch_size = 1 if isinstance(dataset, CaseSubset) else batch_size
        starts = distributed.shard(range(0, len(dataset), batch_size))
        self._batch_indices = [order[start : start + batch_size] for start in starts]

    def __len__(self) -> int:
        return len(self._batch_indices)

    def _load_batch(self, indices: np.ndarray) -> Batch:
        dataset = self.dataset
        if isinstance(dataset, CaseSubset):
            sample = dataset[indices[0]]
            targets = dict(zip(dataset.target_keys, sample.targets[None].long().split(1, 1), strict=True))
            batch = {
                "image": sample.image[None],
                "names": [sample.case.name],
                "patients": [sample.case.patient],
                "subsets": sample.case.subsets,
                # Distances are averaged over cases, so all cases must use one unit.
                "spacing": sample.spacing if dataset.dataset.has_spacing else None,
                **targets,
            }
            return batch if sample.inverse is None else batch | {"image_inverse": [sample.inverse]}
        if isinstance(dataset, ImageSet):
            return {
                "image": normalize_uint8(torch.from_numpy(dataset.images[indices]), self.plan),
                "label": torch.from_numpy(dataset.labels[indices, None]),
                "names": dataset.names[indices].tolist(),
            }
        return {"image": normalize_uint8(torch.from_numpy(dataset[indices]), self.plan)}

    def __iter__(self) -> Iterator[Batch]:
        return map(self._load_batch, self._batch_indices)


def collate_inputs(items: Sequence[dict[Any, Any]]) -> Batch:
    """Stack preprocessed images of one shape, and list each one's scan, spacing and case."""
    images = [item["image"] for item in items]
    batch: Batch = {"image": images[0][None] if len(images) == 1 else torch.stack(images)}
    for key in ("image_scan", "image_spacing", "image_inverse", "case"):
        if key in items[0]:
            batch[key] = [item[key] for item in items]
    return batch


class InferenceLoader:
    """This rank's shard of the unlabelled cases. Files are decoded ahead of the network, in threads.

    Args:
        dataset: the cases.
        preprocessing: transforms a dictionary whose ``image`` is a :class:`Scan`.
        batch_size: above 1, all preprocessed images must have one shape.

    Attributes:
        cases: this rank's cases.
        skipped: the inputs of all ranks that are only listed.
        slides: those that are whole slides, which are not loaded here.
        failures: each case that could not be loaded so far, with the error.
        finished_names: the cases that are not loaded, because an earlier run has exported them.
    """

    def __init__(
        self, *, dataset: Sequence[Case], preprocessing: Compose | Callable[[Any], Any], batch_size: int = 1
    ) -> None:
        self.cases = distributed.shard([case for case in dataset if not case.is_skipped])
        self.skipped = [case for case in dataset if case.is_skipped]
        self.slides = [case for case in self.cases if case.is_slide]
        self.preprocessing = preprocessing
        self.batch_size = batch_size
        self.failures: list[tuple[Case, UserError]] = []
        self.finished_names: set[str] = set()

    def _load_items(self) -> Iterator[dict[Any, Any]]:
        cases = [case for case in self.cases if not case.is_slide and case.name not in self.finished_names]
        load_scan = LoadScand("image")
        # Only decoding is prefetched: torch on a second thread would start a second thread pool.
        decoded = map_with_errors(
            lambda case: load_scan({"image": case.images, "image_volume_index": case.volume_index, "case": case}), cases
        )
        for case, item in create_progress_bar(decoded, "Exporting", len(cases)):
            try:
                if isinstance(item, UserError):
                    raise item
                with raise_user_errors():
                    item = self.preprocessing(item)
            except UserError as error:
                self.failures.append((case, error))
            else:
                yield item

    def __iter__(self) -> Iterator[Batch]:
        items = []
        for item in self._load_items():
            items.append(item)
            if len(items) == self.batch_size:
                yield collate_inputs(items)
                items = []
        if items:
            yield collate_inputs(items)
