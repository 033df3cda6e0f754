"""Pairs each member of a cross-validation with the cases that it held out, for calibration."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from evseg.bundle.load import FOLDS_DIRECTORY, list_member_directories, load_member_networks
from evseg.calibration.calibrator import Member
from evseg.data.cases import Case
from evseg.data.datasets import CachedCaseDataset
from evseg.data.loaders import FullImageLoader
from evseg.data.manifest import get_known_roles, load_split_manifest
from evseg.data.split import Split
from evseg.plan import PlanLike

_MAX_CALIBRATION_CASES = 200


def create_members(
    networks: Sequence[nn.Module], folds: Sequence[Sequence[Case]], data: CachedCaseDataset, plan: PlanLike
) -> list[Member]:
    """Return each network with evenly spaced cases of its fold."""
    limit = max(1, _MAX_CALIBRATION_CASES // len(folds))
    subsets = [data.get_subset(cases[:: math.ceil(len(cases) / limit)]) for cases in folds]
    return [
        Member(network, FullImageLoader(dataset=subset, plan=plan))
        for network, subset in zip(networks, subsets, strict=True)
    ]


def load_members(
    network: nn.Module, *, bundle_root: Path | str, split: Split, data: CachedCaseDataset, plan: PlanLike
) -> list[Member]:
    """Return the members of a cross-validated bundle, if ``split`` has cases of every fold and no new ones.

    Otherwise return none: new cases may come from another site, which the folds do not represent.
    """
    if not (Path(bundle_root) / FOLDS_DIRECTORY).is_dir():
        return []
    directories = list_member_directories(bundle_root)
    known_roles = get_known_roles(split.get_cases(), load_split_manifest(bundle_root))
    if not directories or not all(map(Path.is_dir, directories)) or any(role.image is None for role in known_roles):
        return []
    folds = []
    for directory in directories:
        roles = get_known_roles(split.train, load_split_manifest(directory))
        folds.append([case for case, role in zip(split.train, roles, strict=True) if role.image == "test"])
    return create_members(load_member_networks(network, directories), folds, data, plan) if all(folds) else []
