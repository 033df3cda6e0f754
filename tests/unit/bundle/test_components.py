"""Trained bundles name components and their keywords, so both must stay compatible."""

import inspect
from importlib import import_module
from pathlib import Path
from pydoc import locate

import pytest
import yaml
from pydantic import BaseModel

from evseg.bundle.config_tree import walk_config
from evseg.utils.files import read_json
from evseg.utils.resources import BUNDLES_DIRECTORY, OVERLAYS

SIGNATURES = yaml.safe_load(Path(__file__).with_name("signatures.yaml").read_bytes())


@pytest.fixture(scope="module")
def targets():
    """The evseg ``_target_`` values of the built-in bundles and overlays."""
    configs = [read_json(path) for path in BUNDLES_DIRECTORY.glob("*/configs/*.json")]
    configs += [yaml.safe_load(path.read_bytes()) for path in OVERLAYS.rglob("*.yaml")]
    names = {value for path, value in walk_config(configs) if path and str(path[-1]).endswith("_target_")}
    assert {"evseg.engines.Trainer", "evseg.control.PaperController"} <= names
    return sorted(name for name in names if name.startswith("evseg."))


def list_parameters(component):
    """Return the parameters that can be passed by keyword, including those that ``**kwargs`` passes to a base class."""
    if inspect.isclass(component) and not issubclass(component, BaseModel):
        # The signature of a MapTransform class is that of its __new__, which accepts any argument.
        _, *parameters = inspect.signature(component.__init__).parameters.values()
    else:
        parameters = inspect.signature(component).parameters.values()
    named = [item for item in parameters if item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY)]
    if inspect.isclass(component) and any(item.kind == item.VAR_KEYWORD for item in parameters):
        for base in component.__bases__:
            named += [item for item in list_parameters(base) if item.default is not item.empty]
    return named


def find_incompatibilities(component, required=(), optional=()):
    """Return the stored keywords that ``component`` lacks, and the keywords that it newly requires."""
    parameters = list_parameters(component)
    removed = {*required, *optional} - {item.name for item in parameters}
    newly_required = {item.name for item in parameters if item.default is item.empty} - set(required)
    return removed | newly_required


def test_targets_are_exported_by_their_package(targets):
    for target in targets:
        _, package, name = target.split(".", 2)
        assert name in import_module(f"evseg.{package}").__all__, target


def test_targets_have_a_stored_signature(targets):
    assert set(targets) - SIGNATURES.keys() == set(), "Add these components to signatures.yaml."


def test_components_accept_their_stored_signatures():
    for name, signature in SIGNATURES.items():
        component = locate(name)
        assert component is not None, f"{name} was removed, which requires a migration."
        assert find_incompatibilities(component, **signature) == set(), f"{name} changed, which requires a migration."


@pytest.mark.parametrize(
    ("component", "expected"),
    [
        (lambda size, seed=0, added=0: None, set()),
        (lambda size: None, {"seed"}),
        (lambda size, random_seed=0, **options: None, {"seed"}),
        (lambda size, added, seed=0: None, {"added"}),
        (lambda size, seed: None, {"seed"}),
    ],
)
def test_only_a_new_optional_keyword_is_compatible(component, expected):
    assert find_incompatibilities(component, required=["size"], optional=["seed"]) == expected
