"""``evseg audit``: ranks labelled cases by how likely their label is wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from evseg.bundle.load import get_model_name, load_network
from evseg.calibration.stored import Calibration
from evseg.curation.assignment import AuditAssignment
from evseg.curation.prediction import create_evaluator
from evseg.curation.suspicion import compare_mask
from evseg.data.cases import read_labeled_case
from evseg.data.datasets import CachedCaseDataset, Sample
from evseg.data.image_sets import ImageSet
from evseg.data.loaders import FullImageLoader, collate_inputs
from evseg.export.directories import create_audit_directory
from evseg.export.overlays import write_overlays
from evseg.export.result import CaseResult
from evseg.export.worklist import WorklistRow, create_report_columns, render_report
from evseg.io.geometry import from_canonical
from evseg.io.volumes import apply_nrrd_orientation
from evseg.networks.heads import SoftmaxHead
from evseg.plan import PlanLike, parse_plan
from evseg.transforms.postprocessing import Maps, get_class_indices
from evseg.utils import distributed
from evseg.utils.files import write_csv, write_text
from evseg.utils.labels import IGNORE_INDEX
from evseg.utils.logging import create_progress_bar, logger


class AuditWorkflow:
    """Writes ``cases.csv``, the most suspicious label first, and for segmentation ``report.html`` with its layers.

    Args:
        output_dir: receives the files.
        assignment: the cases, and the model that predicts each.
        data: the preprocessed cases.
        network: the bundle's own model. The members' weights are loaded into copies of it.
        inferer: applies a model.
        head: converts logits to an opinion.
        calibration: the bundle's. The members share it, so that their scores are comparable.
        plan: the model's plan.
        overwrite: whether outputs may be replaced that were modified, or that another step wrote.
    """

    def __init__(
        self,
        *,
        output_dir: Path | str,
        assignment: AuditAssignment,
        data: CachedCaseDataset | ImageSet,
        network: nn.Module,
        inferer: Callable[..., Tensor],
        head: SoftmaxHead,
        calibration: Calibration,
        plan: PlanLike,
        overwrite: bool = False,
    ) -> None:
        self.output_directory = Path(output_dir)
        self.assignment = assignment
        self.data = data
        self.head = head
        self.calibration = calibration
        self.plan = parse_plan(plan)
        self.overwrite = overwrite
        device = next(network.parameters()).device
        self._networks = {assignment.bundle_root: network}
        for directory in set(assignment.models.values()) - {assignment.bundle_root}:
            self._networks[directory] = load_network(deepcopy(network), bundle_root=directory, device=device)
        self._evaluator = create_evaluator(network, inferer, head, calibration, self.plan)

    def _audit_mask(self, sample: Sample) -> WorklistRow:
        case = sample.case
        scan, _ = read_labeled_case(case)
        model_directory = self.assignment.models[case.name]
        self._evaluator.network = self._networks[model_directory]
        inverse = {} if sample.inverse is None else {"image_inverse": sample.inverse}
        (output,) = self._evaluator.predict(collate_inputs([{"image": sample.image, "image_scan": scan, **inverse}]))
        maps = Maps.from_data(output)
        canonical_label = sample.targets[0].cpu().numpy().astype(np.int32)
        label = from_canonical(canonical_label, apply_nrrd_orientation(scan, self.plan))
        prediction = get_class_indices(maps.seg, self.plan.class_values)
        comparison = compare_mask(label, prediction, maps.confidence, maps.predicted_dice, self.plan.class_names)

        # The report steps through the review region, which here is the disagreement.
        maps = replace(maps, review=(label != prediction) & (label != IGNORE_INDEX))
        result = CaseResult(case.name, scan, maps, self.plan, sample.spacing, label=label)
        write_overlays(result, self.output_directory / case.name)
        is_member = model_directory != self.assignment.bundle_root
        return {
            "case": case.name,
            "suspicion": comparison.suspicion,
            "finding": comparison.finding,
            "dice": comparison.dice,
            "predicted_dice": maps.predicted_dice,
            "status": "unfamiliar" if maps.unfamiliar else "familiar",
            "fold": int(model_directory.name) if is_member else None,
            "mask_path": str(case.label),
            **create_report_columns(result),
        }

    def _audit_classes(self, images: ImageSet) -> Iterator[WorklistRow]:
        """``suspicion`` is above 0.5 if another class is more probable than the label."""
        class_names = self.plan.class_names
        for batch in FullImageLoader(dataset=images.get_subset(self.assignment.split.test), plan=self.plan):
            output = self._evaluator.predict(batch)
            opinion = self.calibration(self.head, output["pred"])
            label_probability = opinion.probability.gather(1, output["label"])[:, 0]
            other_probability = opinion.probability.scatter(1, output["label"], 0).amax(1)
            columns = (output["label"][:, 0], opinion.prediction[:, 0], label_probability, other_probability)
            for name, label, prediction, probability, other in zip(
                batch["names"], *(column.tolist() for column in columns), strict=True
            ):
                yield {
                    "case": name,
                    "suspicion": (1 + other - probability) / 2,
                    "label": class_names[label],
                    "prediction": class_names[prediction],
                    "label_probability": probability,
                }

    def _create_local_rows(self) -> list[WorklistRow]:
        if isinstance(self.data, ImageSet):
            return list(self._audit_classes(self.data))
        cases = create_progress_bar(distributed.shard(self.assignment.split.test), "Auditing")
        return [self._audit_mask(self.data[case.name]) for case in cases]

    def _write_worklist(self, rows: list[WorklistRow]) -> None:
        rows.sort(key=lambda row: (-row["suspicion"], row["case"]))
        path = self.output_directory / "cases.csv"
        write_csv(path, rows)
        if self.plan.task == "segmentation":
            path = path.with_name("report.html")
            write_text(path, render_report("audit.html", rows, self.plan, get_model_name(self.assignment.bundle_root)))
        out_of_fold_count = sum(row.get("fold") is not None for row in rows)
        logger.info("Audited %d cases, %d of them out of fold. Open %s", len(rows), out_of_fold_count, path)

    def run(self) -> None:
        case_names = self.assignment.models if self.plan.task == "segmentation" else None
        outputs = create_audit_directory(self.output_directory, case_names)
        with outputs.use(self.overwrite, outputs.remove_files):
            rows = distributed.gather_shards(self._create_local_rows())
            distributed.run_on_rank_zero(lambda: self._write_worklist(rows))
