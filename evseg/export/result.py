"""The input of every per-case writer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from evseg.io.scan import Scan
from evseg.plan import Plan
from evseg.transforms.postprocessing import Maps

if TYPE_CHECKING:
    from evseg.export.objects import PredictedObject


@dataclass(frozen=True)
class CaseResult:
    """
    Attributes:
        name: the case's name, which is the prefix of its output files.
        scan: the input.
        maps: in the shape and the axes of ``scan``.
        plan: the model's plan.
        spacing: in millimetres along the canonical axes, if known.
        objects: the instances in the order of their ids, if the model separates them.
        label: in an audit, the class indices of the case's mask, in the shape and the axes of ``scan``.
    """

    name: str
    scan: Scan
    maps: Maps
    plan: Plan
    spacing: tuple[float, ...] | None
    objects: Sequence[PredictedObject] | None = None
    label: NDArray[np.int32] | None = None
