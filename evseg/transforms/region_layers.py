"""The names of the layers, and so of the files, of a plan's regions."""

from __future__ import annotations

import re
from collections.abc import Iterable

REGION_LAYER_PATTERN = r"(?:region|probability)_[\w-]+"
_MAX_REGION_STEM_LENGTH = 40


def get_region_layer_names(region_names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Return the layer names of each region's mask and probability. They are distinct and valid in file names."""
    stems: dict[str, str] = {}
    for number, name in enumerate(region_names, 1):
        stem = re.sub(r"\W", "_", name)[:_MAX_REGION_STEM_LENGTH]
        is_duplicate = stem.casefold() in map(str.casefold, stems.values())
        stems[name] = f"{stem}-{number}" if is_duplicate else stem
    return {name: (f"region_{stem}", f"probability_{stem}") for name, stem in stems.items()}
