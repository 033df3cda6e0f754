"""The output files of an evaluation."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ignite.engine import Engine, Events

from evseg.data.manifest import ROLES
from evseg.export.directories import create_score_directory, remove_scores
from evseg.export.plots import plot_reliability, plot_risk_coverage
from evseg.handlers.exceptions import call_on_exception
from evseg.metrics import CalibrationError, ErrorRanking
from evseg.utils import distributed
from evseg.utils.files import write_csv, write_json
from evseg.utils.logging import format_metrics, logger

if TYPE_CHECKING:
    from evseg.data.split import Split
    from evseg.handlers.metrics import MetricsHandler

_LOGGED_METRICS = (
    ("cases", "accuracy", "iou", "dice", "ece", "mue"),
    ("region_dice", "region_hd95", "region_surface_dice"),
    ("hd95", "surface_dice", "failure_aurc", "size_coverage"),
    ("object_f1", "object_dice", "object_hausdorff", "review_caught", "review_area"),
    ("ood_auroc", "ood_fpr95", "ood_reject_rate"),
)
"""Each group is logged on one line."""


class ScoreWriter:
    """Writes ``metrics.json``, ``cases.csv``, ``reliability.png`` and ``risk_coverage.png`` after an evaluation.

    Args:
        output_dir: the directory of the files.
        scores: provides the per-case rows and the data of the plots. ``metrics.json`` is ``engine.state.metrics``.
        split: provides ``left_out`` in ``metrics.json``: the number of unscored cases, by reason.
        overwrite: whether outputs may be replaced that were modified, or that ``predict`` wrote.
    """

    accepts_streams = True

    def __init__(
        self, *, output_dir: Path | str, scores: MetricsHandler, split: Split | None = None, overwrite: bool = False
    ) -> None:
        self.output_directory = Path(output_dir)
        self.scores = scores
        self.split = split
        self.overwrite = overwrite
        self._outputs = create_score_directory(self.output_directory)

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, lambda: self._outputs.open(self.overwrite))
        engine.add_event_handler(Events.COMPLETED, self._complete_evaluation)
        call_on_exception(engine, self._outputs.close)

    def _complete_evaluation(self, engine: Engine) -> None:
        if distributed.get_rank() == 0:
            remove_scores(self._outputs)
            self._write_files(engine)
        self._outputs.close(is_finished=True)

    def _write_files(self, engine: Engine) -> None:
        rows = self.scores.get_rows()
        if self.split is not None:  # under torchrun, they are grouped by rank
            indices = {case.name: index for index, case in enumerate(self.split.get_cases(ROLES))}
            rows.sort(key=lambda row: indices.get(row["case"], 0))
        write_csv(self.output_directory / "cases.csv", rows)
        for metric in self.scores.metrics:
            if isinstance(metric, CalibrationError):
                plot_reliability(self.output_directory / "reliability.png", metric.state["bins"])
            elif isinstance(metric, ErrorRanking):
                plot_risk_coverage(self.output_directory / "risk_coverage.png", *metric.compute_risk_coverage())
        left_out = {} if self.split is None else {"left_out": self.split.left_out}
        write_json(self.output_directory / "metrics.json", self.scores.create_report(engine.state.metrics) | left_out)
        for keys in _LOGGED_METRICS:
            if line := format_metrics(engine.state.metrics, keys):
                logger.info(line)
        logger.info("Metrics and plots: %s", self.output_directory)
