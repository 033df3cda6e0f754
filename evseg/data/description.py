"""Reads what a Decathlon or nnU-Net ``dataset.json`` declares."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from evseg.io.mask_encoding import MaskClasses
from evseg.plan import Decision
from evseg.utils.errors import UserError
from evseg.utils.files import read_json


class DatasetDescription(NamedTuple):
    """
    Attributes:
        class_names: the name of each mask value.
        channel_names: the modality or normalization of each channel, in order.
        regions: the mask values of each of nnU-Net's regions. Empty unless a label lists several values.
    """

    class_names: dict[int, str]
    channel_names: list[str]
    regions: dict[str, list[int]]


def _name_region_classes(labels: Mapping[str, list[int]]) -> dict[int, str]:
    """Name each value after the smallest label that contains it, if no other value has that smallest label."""
    names_by_size = sorted(labels, key=lambda name: len(labels[name]))
    values = sorted({value for label_values in labels.values() for value in label_values})
    smallest = {value: next(name for name in names_by_size if value in labels[name]) for value in values}
    value_counts = Counter(smallest.values())
    class_names = {}
    for value, name in smallest.items():
        if len(labels[name]) == 1:
            class_names[value] = name
        else:
            is_unique = value_counts[name] == 1 and f"{name}_only" not in labels
            class_names[value] = f"{name}_only" if is_unique else f"class_{value}"
    return class_names


def _parse_labels(labels: Any, path: Path) -> tuple[dict[int, str], dict[str, list[int]]]:
    """Return the name of each mask value, and the regions."""
    try:
        if all(key.strip().isdigit() and isinstance(name, str) for key, name in labels.items()):
            return {int(value): name for value, name in labels.items()}, {}  # the Decathlon's direction
        values_by_name = {
            name: sorted(set(map(int, value if isinstance(value, list) else [value]))) for name, value in labels.items()
        }
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise UserError(f"{path}: labels must map each name to an integer, or to a list of integers.") from error
    for name, values in values_by_name.items():
        if not values or (len(values) > 1 and (0 in values or name in ("background", "ignore"))):
            raise UserError(
                f"{path}: the label {name!r} has the values {values}. "
                "A region lists one or more foreground values, and background and ignore have one value each."
            )
    if all(len(values) == 1 for values in values_by_name.values()):
        return {values[0]: name for name, values in values_by_name.items()}, {}
    regions = {name: values for name, values in values_by_name.items() if values != [0] and name != "ignore"}
    return _name_region_classes(values_by_name), regions


def read_dataset_description(dataset_dir: Path | str) -> DatasetDescription:
    """Return the declarations of the dataset's ``dataset.json``. They are empty if there is no such file."""
    root = Path(dataset_dir)
    path = (root if root.is_dir() else root.parent) / "dataset.json"
    description = read_json(path) if path.is_file() else {}
    class_names, regions = _parse_labels(description.get("labels", {}) if isinstance(description, dict) else None, path)
    channels = description.get("channel_names") or description.get("modality") or []
    if not isinstance(channels, dict):
        return DatasetDescription(
            class_names, list(map(str, channels if isinstance(channels, list) else [channels])), regions
        )
    if not all(key.strip().isdigit() for key in channels):
        raise UserError(f'{path}: channel_names must map each channel index to a name, as in {{"0": "CT"}}.')
    return DatasetDescription(class_names, [str(channels[key]) for key in sorted(channels, key=int)], regions)


def plan_regions(description: DatasetDescription, classes: MaskClasses) -> Decision:
    """Return the declared regions as unions of ``classes``. Values that no mask contains are omitted."""
    values_by_name = dict(zip(classes.names[1:], classes.values[1:], strict=True))
    regions = []
    for name, mask_values in description.regions.items() if classes.encoding.kind == "classes" else ():
        class_names = [description.class_names[value] for value in mask_values]
        if values := [values_by_name[class_name] for class_name in class_names if class_name in values_by_name]:
            regions.append({"name": name, "values": values})
    return Decision({"regions": regions}, "dataset.json declares them" if regions else None)
