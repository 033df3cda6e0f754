"""Plots of a training run and of an evaluation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from evseg.utils.files import open_atomic

_DPI = 110
_MAX_LEGEND_ENTRIES = 10
_BAR_WIDTH = 0.02


@contextmanager
def create_figure(
    path: Path, row_count: int = 1, column_count: int = 1, panel_size: tuple[float, float] = (4.4, 3.6)
) -> Iterator[list[Any]]:
    """Yield a grid's axes in row-major order, and save it as a PNG on exit. ``panel_size`` is in inches."""
    from matplotlib.figure import Figure  # the import takes 0.5 s, and inference does not need it

    panel_width, panel_height = panel_size
    figure = Figure((panel_width * column_count, panel_height * row_count), layout="constrained")
    yield list(figure.subplots(row_count, column_count, squeeze=False).flat)
    with open_atomic(path) as file:
        figure.savefig(file, format="png", dpi=_DPI)


def plot_history(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Plot the rows of ``history.csv`` against the epoch."""
    panels = {
        "Training loss": ["loss"],
        "KL weight": ["kl_weight"],
        "Prior": [key for key in rows[-1] if key.startswith("prior_")],
        "Reward and its terms": [key for key in rows[-1] if key.startswith("reward")],
        "Validation: higher is better": ["val_accuracy", "val_iou", "val_dice"],
        "Validation: lower is better": ["val_ece", "val_mue", "val_nll"],
    }
    with create_figure(path, 2, 3) as grid:
        for axes, (title, keys) in zip(grid, panels.items(), strict=True):
            axes.set(title=title, xlabel="epoch")
            for key in keys:
                defined_rows = [row for row in rows if row.get(key) is not None]
                if defined_rows:
                    epochs = [row["epoch"] for row in defined_rows]
                    axes.plot(epochs, [row[key] for row in defined_rows], ".-", label=key)
            if 1 < len(axes.lines) <= _MAX_LEGEND_ENTRIES:
                axes.legend(fontsize="small")
            if keys == ["kl_weight"] and all(row["kl_weight"] > 0 for row in rows):
                axes.set_yscale("log")


def plot_reliability(path: Path, bins: Tensor) -> None:
    """``bins`` is ``(3, bin)``: the number of predictions, the number that are correct, and their summed confidence."""
    count, correct_count, confidence_sum = bins[:, bins[0] > 0]
    mean_confidence = confidence_sum / count
    with create_figure(path) as (axes,):
        axes.plot([0, 1], [0, 1], ":", color="grey", label="calibrated")
        axes.plot(mean_confidence, correct_count / count, "o-", label="accuracy")
        axes.bar(mean_confidence, count / count.sum(), _BAR_WIDTH, color="lightgrey", label="fraction of predictions")
        axes.set(title="Reliability", xlabel="mean confidence")
        axes.legend()


def plot_risk_coverage(path: Path, coverage: Tensor, risk: Tensor) -> None:
    with create_figure(path) as (axes,):
        axes.plot(coverage, risk)
        axes.set(title="Risk and coverage", xlabel="fraction kept, least uncertain first", ylabel="error rate")
