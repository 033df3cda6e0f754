"""A package imports only from its own layer and from lower layers."""

import ast

import pytest

from evseg.utils.resources import PACKAGE_DIRECTORY

LAYERS = [
    {"utils"},
    {"plan", "presets", "dirichlet", "expected_dice", "size_interval", "logit_stream"},
    {"io"},
    {"transforms"},
    {"data"},
    {"networks"},
    {"losses", "metrics"},
    {"inferers"},
    {"engines"},
    {"control"},
    {"calibration"},
    {"export"},
    {"handlers"},
    {"bundle"},
    {"curation"},
    {"experiments", "api", "cli", "__main__", "__init__"},
]
LAYER_INDICES = {name: index for index, names in enumerate(LAYERS) for name in names}


def find_runtime_imports(node):
    """Yield the dotted name of everything imported under ``node``, except in ``if TYPE_CHECKING`` blocks."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, f"Relative import in line {node.lineno}"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    is_type_checking = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if is_type_checking else ast.iter_child_nodes(node):
        yield from find_runtime_imports(child)


def find_upward_imports(source, package):
    upward_imports = []
    for name in find_runtime_imports(ast.parse(source)):
        parts = name.split(".")
        if parts[0] != "evseg" or parts[1:] == ["__version__"]:
            continue
        imported_package = parts[1] if len(parts) > 1 else "__init__"
        if LAYER_INDICES.get(imported_package, LAYER_INDICES["__init__"]) > LAYER_INDICES[package]:
            upward_imports.append(name)
    return upward_imports


def test_no_module_imports_from_a_higher_layer():
    violations = []
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        relative_path = path.relative_to(PACKAGE_DIRECTORY)
        package = relative_path.parts[0].removesuffix(".py")
        upward_imports = find_upward_imports(path.read_text(encoding="utf-8"), package)
        violations += [f"{relative_path} imports {name}" for name in upward_imports]
    assert violations == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from evseg.bundle.load import WEIGHTS_PATH", ["evseg.bundle.load.WEIGHTS_PATH"]),
        ("from evseg import __version__, handlers, plan", ["evseg.handlers"]),
        ("def run():\n    import evseg.export", ["evseg.export"]),
        ("if TYPE_CHECKING:\n    import evseg.export", []),
    ],
)
def test_upward_imports_are_detected(source, expected):
    assert find_upward_imports(source, "data") == expected
