"""Writes the configs in bundles/ from their sources in configs/bundles/."""

from __future__ import annotations

import json
from typing import Any

from evseg.bundle.templates import STEPS, generate_config
from evseg.utils.files import write_text
from evseg.utils.resources import BUNDLES_DIRECTORY

LINE_LENGTH = 120


def format_json(value: Any, indent: int = 0, prefix_length: int = 0) -> str:
    """Format ``value`` as JSON, with each list or object on one line if it fits."""
    text = json.dumps(value)
    if not isinstance(value, dict | list) or indent + prefix_length + len(text) < LINE_LENGTH:
        return text
    prefixes = [f"{json.dumps(key)}: " for key in value] if isinstance(value, dict) else [""] * len(value)
    items = value.values() if isinstance(value, dict) else value
    lines = [
        " " * (indent + 2) + prefix + format_json(item, indent + 2, len(prefix))
        for prefix, item in zip(prefixes, items, strict=True)
    ]
    return text[0] + "\n" + ",\n".join(lines) + "\n" + " " * indent + text[-1]


def main() -> None:
    for bundle in sorted(BUNDLES_DIRECTORY.iterdir()):
        for step in STEPS:
            write_text(bundle / "configs" / f"{step}.json", format_json(generate_config(bundle.name, step)) + "\n")


if __name__ == "__main__":
    main()
