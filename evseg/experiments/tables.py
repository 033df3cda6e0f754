"""An experiment's result table and training curves."""

from __future__ import annotations

import csv
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from evseg.experiments.claims import format_claims
from evseg.export.directories import compare_modification_times, read_text_or_empty
from evseg.export.plots import create_figure
from evseg.utils.files import read_json, write_csv, write_text
from evseg.utils.logging import logger
from evseg.utils.output_directory import OutputDirectory

_PLOTTED_COLUMNS = ("kl_weight", "prior_0", "val_accuracy", "val_ece", "val_mue")
_STABILITY_COLUMNS = ("kl_weight", "prior_0", "val_accuracy")
_PANEL_SIZE = (3.6, 3.0)
_RECALL_KEY = re.compile(r"accuracy_\d+")
_SCATTER_SUFFIX = "_scatter.png"
_SCATTER_ACTIONS = ("kl_weight", "prior_0")
_SCATTER_METRICS = ("val_accuracy", "val_ece", "val_mue")


def _compute_score(metrics: Mapping[str, Any]) -> float:
    return metrics["accuracy"] - metrics["ece"] - (metrics["mue"] or 0)


def _compute_final_variation(values: NDArray[np.float64]) -> float | None:
    """Return the coefficient of variation over the last fifth of the epochs (at least 2), or None if the mean is 0."""
    final_values = values[-max(2, len(values) // 5) :]
    mean = final_values.mean()
    return final_values.std() / mean if mean else None


@dataclass(frozen=True)
class RunResult:
    """
    Attributes:
        history: the columns of ``history.csv``, with NaN for empty cells.
        metrics: ``metrics.json``, with the keys ``uncalibrated.<metric>`` and those that :meth:`from_files` derives.
        steps_per_epoch: None if an epoch is one pass over the training images.
    """

    history: dict[str, NDArray[np.float64]]
    metrics: dict[str, Any]
    steps_per_epoch: int | None

    @classmethod
    def from_files(cls, history_path: Path, metrics_path: Path, steps_per_epoch: int | None) -> RunResult:
        rows = list(csv.DictReader(history_path.read_text(encoding="utf-8").splitlines()))
        history = {column: np.array([float(row[column] or "nan") for row in rows]) for column in rows[0]}
        metrics = read_json(metrics_path)
        uncalibrated = metrics["uncalibrated"]
        validation_scores = history["val_accuracy"] - history["val_ece"] - np.nan_to_num(history["val_mue"])
        metrics |= {f"uncalibrated.{key}": value for key, value in uncalibrated.items()}
        metrics |= {f"{column}_cv": _compute_final_variation(history[column]) for column in _STABILITY_COLUMNS}
        recalls = [value for key, value in metrics.items() if _RECALL_KEY.fullmatch(key) and value is not None]
        metrics |= {
            "score": _compute_score(uncalibrated),
            "calibrated_score": _compute_score(metrics),
            "min_recall": min(recalls, default=None),
            "final_noise_rate": history["noise_rate"][-1] if "noise_rate" in history else None,
            "validation_score": validation_scores[-1],
            "final_kl_weight": history["kl_weight"][-1],
            "seconds_per_epoch": history["seconds"].mean(),
        }
        return cls(history, metrics, steps_per_epoch)


class MetricSummary(NamedTuple):
    """A metric's mean and standard deviation over seeds, and its value in the paper. Each is None if undefined."""

    mean: float | None
    std: float | None
    paper_value: float | None


@dataclass(frozen=True)
class ResultRow:
    """One configuration's runs, one for each seed. ``paper_values`` has the paper's results for the first columns."""

    dataset: str
    name: str
    runs: Sequence[RunResult]
    paper_values: Sequence[float | None]

    def compute_statistics(self, column: str) -> tuple[float | None, float | None, int]:
        """Return the mean and standard deviation over the runs that define ``column``, and their number."""
        values = [run.metrics[column] for run in self.runs if run.metrics.get(column) is not None]
        mean = float(np.mean(values)) if values else None
        std = float(np.std(values, ddof=1)) if len(values) > 1 else None
        return mean, std, len(values)

    def summarize_metric(self, column: str, column_index: int) -> MetricSummary:
        mean, std, _ = self.compute_statistics(column)
        paper_value = self.paper_values[column_index] if column_index < len(self.paper_values) else None
        return MetricSummary(mean, std, paper_value)


def _format_summary(summary: MetricSummary) -> str:
    if summary.mean is None:
        text = "none"
    elif summary.std is None:
        text = f"{summary.mean:.4f}"
    else:
        text = f"{summary.mean:.3f} ± {summary.std:.3f}"
    return text if summary.paper_value is None else f"{text} ({summary.paper_value:g})"


def _format_heading(experiment: Mapping[str, Any]) -> str:
    return f"# {experiment['title']}\n\n{experiment.get('description', '')}".strip()


def _plot_curves(path: Path, rows: Sequence[ResultRow]) -> None:
    """Plot each row's mean over seeds, with a band from the minimum to the maximum."""
    datasets = list(dict.fromkeys(row.dataset for row in rows))
    column_count = len(_PLOTTED_COLUMNS)
    with create_figure(path, len(datasets), column_count, _PANEL_SIZE) as grid:
        for row in rows:
            start = datasets.index(row.dataset) * column_count
            dataset_axes = grid[start : start + column_count]
            epochs = row.runs[0].history["epoch"]
            for axes, column in zip(dataset_axes, _PLOTTED_COLUMNS, strict=True):
                values = np.array([run.history[column] for run in row.runs])
                axes.plot(epochs, values.mean(0), ".-", label=row.name)
                axes.fill_between(epochs, values.min(0), values.max(0), alpha=0.2)
                axes.set(title=f"{row.dataset}: {column}", xlabel="epoch")
            kl_weight_axes = dataset_axes[0]
            kl_weight_axes.set_yscale("symlog", linthresh=0.01)
            kl_weight_axes.legend(fontsize="x-small")


def _plot_actions_against_metrics(path: Path, rows: Sequence[ResultRow]) -> None:
    """Plot each validation metric against the KL weight and the prior, with a point for each epoch of each seed."""
    pairs = [(action, metric) for action in _SCATTER_ACTIONS for metric in _SCATTER_METRICS]
    with create_figure(path, len(rows), len(pairs), _PANEL_SIZE) as grid:
        for axes, (row, (action, metric)) in zip(grid, product(rows, pairs), strict=True):
            for run in row.runs:
                axes.scatter(run.history[action], run.history[metric], c=run.history["epoch"], s=10)
            axes.set(title=f"{row.dataset}: {row.name}", xlabel=action, ylabel=metric)


def create_table_directory(stem: Path) -> OutputDirectory:
    """Return the directory of :func:`write_results`."""
    names = [stem.with_suffix(suffix).name for suffix in (".md", ".csv", ".png")]

    def recognize_table(directory: Path) -> dict[str, bool]:
        is_table = "of the usual epochs" in read_text_or_empty(directory / names[0])
        return compare_modification_times(directory, names, names[-1]) if is_table else {}

    return OutputDirectory(
        stem.parent, f"experiment {stem.name}", [*names, stem.name + _SCATTER_SUFFIX], recognize_table
    )


def write_results(stem: Path, experiment: Mapping[str, Any], settings: str, rows: Sequence[ResultRow]) -> None:
    """Write ``<stem>.csv``, ``<stem>.md`` and ``<stem>.png``. ``settings`` is printed above the Markdown table."""
    columns = experiment["columns"]
    header = ["dataset", "run", "epochs", *columns]
    markdown_rows = [header, ["---"] * len(header)]
    csv_rows = []
    for row in rows:
        epoch_count = len(row.runs[0].history["epoch"])
        steps_per_epoch = row.runs[0].steps_per_epoch
        length = f"{epoch_count} of {steps_per_epoch} steps" if steps_per_epoch else str(epoch_count)
        markdown_row = [row.dataset, row.name, length]
        csv_row = {"dataset": row.dataset, "run": row.name, "epochs": epoch_count, "seeds": len(row.runs)}
        for column_index, column in enumerate(columns):
            summary = row.summarize_metric(column, column_index)
            markdown_row.append(_format_summary(summary))
            csv_row |= {column: summary.mean, f"{column}_spread": summary.std, f"{column}_paper": summary.paper_value}
        markdown_rows.append(markdown_row)
        csv_rows.append(csv_row)

    table = "\n".join(f"| {' | '.join(cells)} |" for cells in markdown_rows)
    legend = "Mean ± standard deviation over seeds; the paper's value is in parentheses."
    write_csv(stem.with_suffix(".csv"), csv_rows)
    paragraphs = [_format_heading(experiment), f"{settings}. {legend}", table]
    if claims := format_claims(experiment.get("claims", ()), rows):
        paragraphs.append("\n".join(f"- {claim}" for claim in claims))
    paragraphs.append(f"![Training curves]({quote(stem.with_suffix('.png').name)})")
    if experiment.get("scatter"):
        scatter_path = stem.with_name(stem.name + _SCATTER_SUFFIX)
        _plot_actions_against_metrics(scatter_path, rows)
        paragraphs.append(f"![Validation metrics against the controller's actions]({quote(scatter_path.name)})")
    write_text(stem.with_suffix(".md"), "\n\n".join(paragraphs) + "\n")
    _plot_curves(stem.with_suffix(".png"), rows)
    logger.info("%s\nTable and plots: %s.md, .csv, .png", table, stem)


def write_page(stem: Path, experiment: Mapping[str, Any], section_paths: Sequence[Path]) -> None:
    """Write ``<stem>.md``, with the Markdown of each listed experiment as a section."""
    sections = [f"#{path.read_text(encoding='utf-8')}" for path in section_paths]
    write_text(stem.with_suffix(".md"), "\n".join([_format_heading(experiment) + "\n", *sections]))
    logger.info("Page: %s.md", stem)
