"""Lookups, edits and differences on unparsed configs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from monai.bundle import ReferenceResolver

Config = dict[str, Any]
ConfigPath = tuple[str | int, ...]

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "<missing>"})()
APPEND = "+"
"""As the last key of a path, this denotes items appended to a list."""


def parse_id(config_id: str) -> ConfigPath:
    return tuple(int(key) if key.isdigit() else key for key in ReferenceResolver.split_id(config_id))


def format_id(path: ConfigPath) -> str:
    return ReferenceResolver.sep.join(str(key) for key in path if key != APPEND)


def get_value(config: Any, path: ConfigPath) -> Any:
    """Return the value at ``path``, or :data:`MISSING`."""
    for key in path:
        try:
            config = config[key]
        except (KeyError, IndexError, TypeError):
            return MISSING
    return config


def set_value(config: Config, path: ConfigPath, value: Any) -> None:
    """Set the value at ``path`` in place. :data:`MISSING` deletes it."""
    parent = get_value(config, path[:-1])
    if path[-1] == APPEND:
        parent.extend(value)
    elif value is MISSING:
        parent.pop(path[-1], None)
    else:
        parent[path[-1]] = value


def find_edits(original: Any, edited: Any, path: ConfigPath = ()) -> dict[ConfigPath, Any]:
    """Return the :func:`set_value` calls that turn ``original`` into ``edited``."""
    edits: dict[ConfigPath, Any] = {}
    if isinstance(original, dict) and isinstance(edited, dict) and original.get("_target_") == edited.get("_target_"):
        for key in original | edited:
            edits |= find_edits(original.get(key, MISSING), edited.get(key, MISSING), (*path, key))
    elif isinstance(edited, list) and _is_component_list(original) and len(edited) >= len(original):
        for index, item in enumerate(original):
            edits |= find_edits(item, edited[index], (*path, index))
        if len(edited) > len(original):
            edits[(*path, APPEND)] = edited[len(original) :]
    elif original != edited:
        edits[path] = edited
    return edits


def _is_component_list(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def walk_config(config: Any, path: ConfigPath = ()) -> Iterator[tuple[ConfigPath, Any]]:
    """Yield every value with its path, parents first."""
    yield path, config
    if isinstance(config, dict | list):
        for key, value in config.items() if isinstance(config, dict) else enumerate(config):
            yield from walk_config(value, (*path, key))


def find_references(config: Any) -> set[str]:
    """Return the top-level ids that ``config`` refers to, by ``@`` reference or ``%`` macro."""
    ids: set[str] = set()
    for _, value in walk_config(config):
        if isinstance(value, str):
            text = "@" + value[1:] if value.startswith("%") else value
            ids.update(ReferenceResolver.split_id(name)[0] for name in ReferenceResolver.match_refs_pattern(text))
    return ids - {""}


def find_dependencies(config: Mapping[str, Any], ids: Iterable[str]) -> list[str]:
    """Return those of ``ids`` that are in ``config``, and every id that they depend on."""
    found = [config_id for config_id in ids if config_id in config]
    for config_id in found:
        found += sorted(find_references(config[config_id]) & config.keys() - set(found))
    return found
