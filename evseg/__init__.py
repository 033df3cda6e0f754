"""Evidential segmentation on MONAI: masks with per-pixel uncertainty from one forward pass."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathlib import Path

    from evseg.api import Model

__version__ = "0.2.0"


def load(bundle: Path | str | None = None, **options: object) -> Model:
    """Load a trained segmentation bundle for inference on arrays and files.

    Args:
        bundle: the bundle's root directory. The default is the shipped gland model.
        options: overrides of its ``inference.json``: ``device``, ``ensemble``, ``flips``, ``precision`` and
            ``pixel_size``.
    """
    from evseg.api import Model  # torch and MONAI take seconds to import, and --help needs neither

    return Model(bundle, **options)
