"""The average of several networks, which an inferer applies like one network."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn


class Ensemble(nn.Module):
    """Averages the members' outputs. For exponential evidence that is a geometric mean, so disagreement is vacuity."""

    def __init__(self, members: Iterable[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.accepts_any_size = getattr(self.members[0], "accepts_any_size", False)
        self.training = self.members[0].training

    def with_zoom(self, zoom: float) -> Ensemble:
        """Return the ensemble for inputs that are magnified by ``zoom``."""
        members: Any = self.members
        return Ensemble(member.with_zoom(zoom) if hasattr(member, "with_zoom") else member for member in members)

    def forward(self, images: Tensor) -> Tensor:
        first, *others = self.members
        return sum((member(images).float() for member in others), first(images).float()) / len(self.members)
