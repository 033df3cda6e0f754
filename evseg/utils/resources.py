"""Paths of the bundles and overlays: inside the package in a wheel, next to it in a checkout."""

from pathlib import Path

from evseg.utils.errors import UserError

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
ROOT = PACKAGE_DIRECTORY if (PACKAGE_DIRECTORY / "bundles").is_dir() else PACKAGE_DIRECTORY.parent
BUNDLES_DIRECTORY = ROOT / "bundles"
OVERLAYS = ROOT / "configs"
SHIPPED_MODEL = BUNDLES_DIRECTORY / "glas_segmentation"


def list_bundle_names() -> list[str]:
    return sorted(path.name for path in BUNDLES_DIRECTORY.iterdir())


def format_overlay_names(category: str) -> str:
    return ", ".join(sorted(path.stem for path in (OVERLAYS / category).glob("*.yaml")))


def find_overlay(category: str, name: str) -> Path:
    """Return the path of a built-in overlay, given its name, or of a user's overlay, given its path."""
    for path in (OVERLAYS / category / f"{name}.yaml", Path(name)):
        if path.is_file():
            return path
    raise UserError(
        f"{name!r} is neither an existing file nor one of the {category}: {format_overlay_names(category)}."
    )
