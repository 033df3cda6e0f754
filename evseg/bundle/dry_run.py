"""``--dry_run``: builds and checks everything that training needs, and reports it instead of training."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch

from evseg.bundle.config_tree import Config, get_value
from evseg.bundle.outputs import CONTACT_SHEET_PATH, create_dry_run_directory
from evseg.data.cases import Case
from evseg.data.datasets import CachedCaseDataset, Sample
from evseg.data.image_sets import ImageSet
from evseg.data.manifest import ROLES
from evseg.data.split import Split
from evseg.export.contact_sheet import MAX_TILE_COUNT, Tile, write_contact_sheet
from evseg.io.mask_values import format_mask_value
from evseg.plan import Plan, PlanLike, parse_plan
from evseg.transforms.preprocessing import normalize_uint8
from evseg.utils import distributed
from evseg.utils.logging import logger

_MAX_LISTED_IMAGES = 50
"""For classification. All segmentation cases are listed."""


def create_dry_run_entries(config: Config) -> Config:
    """Return the entries that turn a training config into its dry run."""
    arguments = {key: f"@{key}" for key in ("output_dir", "data", "split", "plan", "overwrite")}
    component = {"_target_": f"{__name__}.report_dataset", "_requires_": "@workflow", **arguments}
    entries: Config = {"run": [component], "tensorboard": False}
    is_initialized = get_value(config, ("network", "_target_")) == "evseg.bundle.initialize_network"
    if is_initialized and config.get("pretrained") and not Path(str(config["pretrained"])).is_file():
        entries["network"] = config["network"] | {"pretrained": None}
    if config.get("downloads"):
        entries["source"] = config["source"] | {"url": None}
    if config["data"].get("_target_") == "evseg.data.CachedCaseDataset":
        entries["data"] = config["data"] | {"roles": list(ROLES)}
    return entries


def _list_classes(case: Case, data: CachedCaseDataset | ImageSet) -> list[int]:
    if isinstance(data, ImageSet):
        return [case.class_index or 0]
    return [index for index in data[case.name].targets[0].unique().long().tolist() if index >= 0]


def _log_cases(split: Split, plan: Plan) -> None:
    rows = [(role, case) for role in ROLES for case in split[role]]
    logger.info("Cases: %d", len(rows))
    listed_rows = rows if plan.task == "segmentation" else rows[:: 1 + len(rows) // _MAX_LISTED_IMAGES]
    for role, case in listed_rows:
        image = f"{case.images[0]}{f' and {len(case.images) - 1} more' * (len(case.images) > 1)}" if case.images else ""
        image += f" at x={case.box[0]}, y={case.box[1]}" if case.box else ""
        logger.info("  %-10s  %s  %s", role, image or case.name, case.label or plan.class_names[case.class_index or 0])
    if len(listed_rows) < len(rows):
        logger.info("  ... and %d more", len(rows) - len(listed_rows))
    logger.info("Split:")
    for role in ROLES:
        patient_count = len({case.patient for case in split[role]} - {None})
        logger.info(
            "  %-10s  %d cases%s", role, len(split[role]), f" of {patient_count} patients" * bool(patient_count)
        )


def _log_classes(split: Split, plan: Plan, encoding_values: Sequence[int], classes: Mapping[str, list[int]]) -> None:
    logger.info("Classes, with the number of cases that contain each:")
    counts = {role: Counter(chain.from_iterable(classes[case.name] for case in split[role])) for role in ROLES}
    for index, name in enumerate(plan.class_names):
        value = f" (mask value {format_mask_value(encoding_values[index])})" if encoding_values else ""
        logger.info("  %s%s: %s", name, value, ", ".join(f"{role} {counts[role][index]}" for role in ROLES))


def _select_cases(cases: Sequence[Case], classes: Mapping[str, list[int]]) -> list[Case]:
    """Return cases of each class in turn, so that the sheet shows rare classes and empty masks too."""
    cases_by_class = defaultdict(list)
    for case in cases:
        for index in [index for index in classes[case.name] if index] or [0]:
            cases_by_class[index].append(case)
    spread = [items[:: max(1, len(items) // MAX_TILE_COUNT)] for _, items in sorted(cases_by_class.items())]
    selected = {case.name: case for case in chain.from_iterable(zip_longest(*spread)) if case is not None}
    return list(selected.values())[:MAX_TILE_COUNT]


def _create_segmentation_tile(sample: Sample, title: str) -> Tile:
    """A volume is shown by its axial slice with the most foreground, in radiological convention."""
    image: Any = sample.image.cpu().numpy()
    classes: Any = sample.targets[0].cpu().numpy().astype(np.int32)
    if classes.ndim == 3:
        axis = 2 if min(classes.shape) > 1 else int(np.argmin(classes.shape))
        classes = np.moveaxis(classes, axis, 0)
        image = np.moveaxis(image, 1 + axis, 0)
        index = int((classes > 0).sum((1, 2)).argmax())
        image = image[int((index + 0.5) * len(image) / len(classes))].swapaxes(1, 2)[:, ::-1, ::-1]
        classes = classes[index].T[::-1, ::-1]
    return Tile(title, image, classes)


def _create_tile(case: Case, role: str, data: CachedCaseDataset | ImageSet, plan: Plan) -> Tile:
    if isinstance(data, CachedCaseDataset):
        return _create_segmentation_tile(data[case.name], f"{case.name} ({role})")
    image = normalize_uint8(torch.from_numpy(data.get_subset([case]).images[0]), plan)
    return Tile(f"{plan.class_names[case.class_index or 0]}\n{case.name}", image.numpy())


def report_dataset(
    *, output_dir: Path | str, data: CachedCaseDataset | ImageSet, split: Split, plan: PlanLike, overwrite: bool = False
) -> Path:
    """Log the cases, the split, the classes and the plan, and return the path of the contact sheet."""
    plan = parse_plan(plan)
    roles = {case.name: role for role in ROLES for case in split[role]}
    cases = split.get_cases(ROLES)
    classes = {case.name: _list_classes(case, data) for case in cases}
    _log_cases(split, plan)
    encoding = data.mask_encoding if isinstance(data, CachedCaseDataset) else None
    _log_classes(split, plan, encoding.values if encoding and encoding.kind == "classes" else [], classes)
    logger.info("Plan, with the reasons logged above:")
    for key, value in plan:
        if key in plan.model_fields_set:
            logger.info("  %s = %s", key, value)
    path = Path(output_dir) / CONTACT_SHEET_PATH
    tiles = [_create_tile(case, roles[case.name], data, plan) for case in _select_cases(cases, classes)]
    with create_dry_run_directory(Path(output_dir)).use(overwrite):
        distributed.run_on_rank_zero(lambda: write_contact_sheet(path, tiles, plan))
    logger.info("Dry run: nothing was trained. Contact sheet: %s", path)
    return path
