"""Handlers that write an evaluator's predictions to files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from ignite.engine import Engine, Events
from monai.engines import IterationEvents
from torch import Tensor

from evseg.export.case_source import write_case_source
from evseg.export.classification import create_error_row, create_prediction_row
from evseg.export.dicom_seg import write_dicom_seg
from evseg.export.geojson import write_geojson
from evseg.export.objects import measure_instances, write_object_table
from evseg.export.overlays import write_overlays
from evseg.export.rasters import write_maps
from evseg.export.result import CaseResult
from evseg.export.rtstruct import write_rtstruct
from evseg.export.slides import write_slide
from evseg.export.worklist import (
    WorklistRow,
    create_case_row,
    create_failure_row,
    create_skipped_row,
    sort_rows,
    write_worklist,
)
from evseg.handlers.export_progress import ExportProgress
from evseg.inferers.whole_slide import WholeSlideInferer
from evseg.plan import PlanLike, parse_plan
from evseg.transforms.postprocessing import Maps, Postprocessor
from evseg.transforms.preprocessing import Preprocess
from evseg.utils import distributed
from evseg.utils.errors import UserError, check_choice
from evseg.utils.files import write_csv
from evseg.utils.logging import logger

if TYPE_CHECKING:
    from evseg.calibration.stored import Calibration
    from evseg.data.cases import Case
    from evseg.data.loaders import InferenceLoader
    from evseg.networks.heads import SoftmaxHead
    from evseg.transforms.instances import SeparateInstances

WRITERS: dict[str, Callable[[CaseResult, Path], None]] = {
    "maps": write_maps,
    "overlays": write_overlays,
    "geojson": write_geojson,
    "dicom_seg": write_dicom_seg,
    "rtstruct": write_rtstruct,
}
"""The writer of each format. A writer skips the cases that its format does not apply to."""

_MAX_PENDING_CASES = 8
_MAX_PENDING_PIXELS = 2**23


def _raise_problems(rows: Sequence[dict[str, Any]]) -> None:
    problems = [row["problem"] for row in rows if row["problem"]]
    if problems:
        raise UserError(*problems)


class ExportHandler:
    """Writes each case's files and, when the evaluator completes, the slides, ``cases.csv`` and ``report.html``.

    The evaluator's postprocessing must include ``EvidentialActivationsd``. Cases are buffered, and written in parallel
    between forward passes: writing during a pass would stall the network's threads. A case that cannot be read or
    written is listed in the worklist, and its error is raised after all other cases have been exported.

    Args:
        output_dir: receives the worklist, and a directory for each case.
        dataloader: the evaluator's data loader, which also provides the slides and the unreadable cases.
        plan: the model's plan.
        head: converts the logits of slides to opinions.
        calibration: provides the review threshold and its guarantee.
        pixel_size: of the slides, in micrometres. It overrides their metadata.
        slides: infers the slides. The default is ``WholeSlideInferer()``.
        separate: separates the instances in slides, as ``SeparateInstancesd`` does in the other cases.
        model_name: shown in the report.
        formats: keys of :data:`WRITERS`. Slides always get OME-TIFF maps, overlays and GeoJSON.
        run_identity: identifies the model and the settings. Cases that a run with this identity has exported are
            not exported again, unless their input or output files have changed. With None, every case is exported.
        overwrite: whether outputs may be replaced that were modified, or that ``evaluate`` wrote.
    """

    accepts_streams = True

    def __init__(
        self,
        *,
        output_dir: Path | str,
        dataloader: InferenceLoader,
        plan: PlanLike,
        head: SoftmaxHead,
        calibration: Calibration,
        pixel_size: float | None = None,
        slides: WholeSlideInferer | None = None,
        separate: SeparateInstances | None = None,
        model_name: str = "unnamed",
        formats: Sequence[str] = tuple(WRITERS),
        run_identity: str | None = None,
        overwrite: bool = False,
    ) -> None:
        format_names = [formats] if isinstance(formats, str) else formats
        for format_name in format_names:
            check_choice("formats", format_name, WRITERS)
        if calibration.review is None:
            raise UserError("calibration.review is None, but ExportHandler requires a review threshold. Recalibrate.")
        self.output_directory = Path(output_dir)
        self.dataloader = dataloader
        self.plan = parse_plan(plan)
        self.review = calibration.review
        self.slides = WholeSlideInferer() if slides is None else slides
        self.separate = separate
        self.model_name = model_name
        self._writers = [WRITERS[format_name] for format_name in format_names]
        self._preprocess = Preprocess(plan=self.plan, pixel_size=pixel_size)
        self._postprocessor = Postprocessor(head=head, calibration=calibration, plan=self.plan)
        self._pending: list[tuple[Case, CaseResult]] = []
        self._rows: list[WorklistRow] = []
        self._progress = ExportProgress(self.output_directory, dataloader, run_identity, overwrite, has_case_files=True)

    def attach(self, engine: Engine) -> None:
        self._progress.attach(engine)
        engine.add_event_handler(Events.STARTED, self._reset_state)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._add_batch)
        engine.add_event_handler(Events.COMPLETED, self._complete_export)

    def _reset_state(self) -> None:
        self._pending = []
        self._rows = list(self._progress.finished_rows.values())

    def _add_batch(self, engine: Any) -> None:
        if not isinstance(engine.state.output, list):
            raise UserError("ExportHandler requires an evaluator whose postprocessing includes EvidentialActivationsd.")
        for inputs, outputs in zip(engine.state.batch, engine.state.output, strict=True):
            case = inputs["case"]
            maps = Maps.from_data({**inputs, **outputs})
            result = CaseResult(case.name, inputs["image_scan"], maps, self.plan, inputs["image_spacing"])
            self._pending.append((case, result))
        pixel_count = sum(result.maps.seg.size for _, result in self._pending)
        if len(self._pending) >= _MAX_PENDING_CASES or pixel_count >= _MAX_PENDING_PIXELS:
            self._flush_pending()

    def _flush_pending(self) -> None:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            futures = [pool.submit(self._export_case, case, result) for case, result in self._pending]
        self._pending = []
        self._rows += [future.result() for future in futures]

    def _export_case(self, case: Case, result: CaseResult) -> WorklistRow:
        if result.maps.instances is not None:
            result = replace(result, objects=measure_instances(result.maps, self.plan))
        try:
            write_object_table(result, self.output_directory / case.name)
            for write_format in self._writers:
                write_format(result, self.output_directory / case.name)
            return self._record_row(case, result, create_case_row(result, self.review))
        except UserError as error:
            return create_failure_row(case.name, error)
        except Exception as error:  # a header that one format's library rejects must not abort the other cases
            problem = f"{case.images[0]}: writing its output files failed ({type(error).__name__}: {error})."
            return create_failure_row(case.name, UserError(problem))

    def _export_slide(self, case: Case, evaluator: Any) -> WorklistRow:
        def predict_logits(image: Tensor) -> Tensor:
            return evaluator.predict({"image": image}, postprocess=False)["pred"]

        try:
            prediction = self.slides(
                case.images[0],
                predict=predict_logits,
                preprocess=self._preprocess,
                postprocessor=self._postprocessor,
                separate=self.separate,
            )
            result, pixel_counts = write_slide(prediction, case.name, self.plan, self.output_directory / case.name)
            return self._record_row(case, result, create_case_row(result, self.review, pixel_counts))
        except UserError as error:
            return create_failure_row(case.name, error)

    def _record_row(self, case: Case, result: CaseResult, row: WorklistRow) -> WorklistRow:
        write_case_source(case, result, row["result_id"], self.output_directory / case.name)
        self._progress.add_rows([row])
        return row

    def _complete_export(self, engine: Engine) -> None:
        self._flush_pending()
        self._rows += [
            self._export_slide(case, engine)
            for case in self.dataloader.slides
            if case.name not in self._progress.finished_rows
        ]
        self._rows += [create_failure_row(case.name, error) for case, error in self.dataloader.failures]
        rows = sort_rows(distributed.gather_shards(self._rows))
        if distributed.get_rank() == 0:
            self._progress.remove_case_files({row["case"] for row in rows if row["problem"]})
            listed_rows = rows + [create_skipped_row(case.name, case.problem) for case in self.dataloader.skipped]
            write_worklist(
                self.output_directory, listed_rows, plan=self.plan, review=self.review, model_name=self.model_name
            )
        self._progress.finish()

        status_counts = Counter(row["status"] for row in rows)
        logger.info(
            "Cases exported: %d, of which unfamiliar: %d, familiar but with a large novel region: %d. "
            "Failed: %d. Skipped: %d.",
            len(rows) - status_counts["failed"],
            status_counts["unfamiliar"],
            status_counts["novel"],
            status_counts["failed"],
            len(self.dataloader.skipped),
        )
        logger.info("Open %s", self.output_directory / "report.html")
        _raise_problems(rows)


class ClassificationExportHandler:
    """Writes ``cases.csv``: each image's class, confidence, uncertainty and class probabilities, in input order.

    The errors of unreadable images are raised after the file is written.

    Args:
        output_dir: the directory of the file.
        dataloader: the evaluator's data loader, which also provides the unreadable cases.
        plan: provides the class names.
        head: converts logits to an opinion.
        calibration: provides the logit scaling.
        run_identity: as in :class:`ExportHandler`.
        overwrite: as in :class:`ExportHandler`.
    """

    def __init__(
        self,
        *,
        output_dir: Path | str,
        dataloader: InferenceLoader,
        plan: PlanLike,
        head: SoftmaxHead,
        calibration: Calibration,
        run_identity: str | None = None,
        overwrite: bool = False,
    ) -> None:
        self.path = Path(output_dir) / "cases.csv"
        self.dataloader = dataloader
        self.class_names = parse_plan(plan).class_names
        self.head = head
        self.calibration = calibration
        self._rows: dict[str, dict[str, Any]] = {}
        self._progress = ExportProgress(Path(output_dir), dataloader, run_identity, overwrite, has_case_files=False)

    def attach(self, engine: Engine) -> None:
        self._progress.attach(engine)
        engine.add_event_handler(Events.STARTED, self._reset_state)
        engine.add_event_handler(IterationEvents.FORWARD_COMPLETED, self._add_batch)  # before any decollation
        engine.add_event_handler(Events.COMPLETED, self._complete_export)

    def _reset_state(self) -> None:
        self._rows = dict(self._progress.finished_rows)

    def _add_batch(self, engine: Any) -> None:
        opinion = self.calibration(self.head, engine.state.output["pred"])
        columns = (engine.state.batch["case"], opinion.probability.tolist(), opinion.uncertainty[:, 0].tolist())
        for case, probabilities, uncertainty in zip(*columns, strict=True):
            self._rows[case.name] = create_prediction_row(case.name, self.class_names, probabilities, uncertainty)
        self._progress.add_rows([self._rows[case.name] for case in engine.state.batch["case"]])

    def _complete_export(self) -> None:
        for case in self.dataloader.slides:
            problem = f"{case.images[0]}: is a whole slide, which a classifier does not accept. Crop it."
            self._rows[case.name] = create_error_row(case.name, self.class_names, problem)
        for case, error in self.dataloader.failures:
            self._rows[case.name] = create_error_row(case.name, self.class_names, str(error))
        rows = distributed.gather_shards([self._rows[case.name] for case in self.dataloader.cases])
        if distributed.get_rank() == 0:
            skipped_rows = [
                create_error_row(case.name, self.class_names, str(case.problem)) for case in self.dataloader.skipped
            ]
            write_csv(self.path, rows + skipped_rows)
        self._progress.finish()
        logger.info("Classified %d images: %s", sum(not row["problem"] for row in rows), self.path)
        _raise_problems(rows)
