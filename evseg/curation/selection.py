"""``evseg select``: ranks unlabelled images by what labelling them would teach the model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from evseg.calibration.stored import Calibration
from evseg.curation.coverage import iterate_selection
from evseg.curation.embedding import EmbeddingRecorder, compute_thumbnails
from evseg.curation.prediction import create_evaluator
from evseg.data.cases import Case
from evseg.data.fingerprints import compute_fingerprints, hash_arrays
from evseg.data.loaders import Batch, InferenceLoader
from evseg.data.manifest import Manifest, get_known_roles
from evseg.export.directories import create_selection_directory
from evseg.io.scan import Scan
from evseg.networks.heads import SoftmaxHead
from evseg.plan import PlanLike, parse_plan
from evseg.transforms.postprocessing import Maps
from evseg.transforms.preprocessing import resize_to_uint8
from evseg.utils import distributed
from evseg.utils.errors import UserError
from evseg.utils.files import write_csv
from evseg.utils.logging import logger

_MIN_WEIGHT = 0.05
"""A confident prediction may be wrong too."""


@dataclass(frozen=True, slots=True)
class _Candidate:
    case: Case
    expected_error: float
    novelty: float
    embedding: NDArray[np.float32]
    thumbnail: NDArray[np.float16]

    def compute_weight(self) -> float:
        return _MIN_WEIGHT + 1 - (1 - self.expected_error) * (1 - self.novelty)


class SelectionWorkflow:
    """Writes ``cases.csv``: the images to label next, best first.

    An image's weight grows with its expected error and its novelty, and :func:`iterate_selection` spreads the
    selection over the weighted pool. The errors of unreadable images are raised after the file is written.

    Args:
        output_dir: the directory of the file.
        count: the number of images to select.
        dataloader: the pool.
        network: the model, with its novelty output if it has one.
        inferer: applies it.
        head: converts logits to an opinion.
        calibration: provides the logit scaling and the out-of-distribution detector.
        plan: the model's plan.
        manifest: the images that it lists are labelled already.
        overwrite: whether outputs may be replaced that were modified, or that another step wrote.
    """

    def __init__(
        self,
        *,
        output_dir: Path | str,
        count: int,
        dataloader: InferenceLoader,
        network: nn.Module,
        inferer: Callable[..., Tensor],
        head: SoftmaxHead,
        calibration: Calibration,
        plan: PlanLike,
        manifest: Manifest,
        overwrite: bool = False,
    ) -> None:
        self.output_directory = Path(output_dir)
        self.count = count
        self.dataloader = dataloader
        self.head = head
        self.calibration = calibration
        self.plan = parse_plan(plan)
        self.manifest = manifest
        self.overwrite = overwrite
        self._recorder = EmbeddingRecorder(network, inferer, self.plan)
        self._evaluator = create_evaluator(network, inferer, head, calibration, self.plan)

    def _add_fingerprints(self, case: Case, scan: Scan) -> Case:
        """A classifier's manifest has the fingerprints of the resized images."""
        if self.plan.task == "classification":
            resized = resize_to_uint8(scan.pixels, self.plan.channels, self.plan.patch, case.images[0])
            return replace(case, fingerprint=hash_arrays([resized]))
        return replace(case, **compute_fingerprints(case, scan)._asdict())

    def _compute_scores(self, output: Any) -> Iterator[Sequence[float]]:
        """Yield each image's expected error and novelty, both in [0, 1]."""
        if self.plan.task == "classification":
            opinion = self.calibration(self.head, output["pred"])
            novelty = torch.zeros_like(opinion.confidence) if opinion.novelty is None else opinion.novelty
            yield from torch.cat([1 - opinion.confidence, novelty], 1).tolist()
            return
        for maps in map(Maps.from_data, output):
            mean_novelty = 0.0 if maps.novelty is None else float(maps.novelty.mean())
            yield 1 - maps.predicted_dice, 1.0 if maps.unfamiliar else mean_novelty

    def _create_candidates(self, batch: Batch) -> list[_Candidate]:
        with self._recorder.record_features():
            output = self._evaluator.predict(dict(batch))
        thumbnails = compute_thumbnails(batch["image"])
        columns = (
            map(self._add_fingerprints, batch["case"], batch["image_scan"]),
            self._compute_scores(output),
            self._recorder.compute_embeddings(thumbnails).numpy(),
            thumbnails.numpy(),
        )
        return [
            _Candidate(case, expected_error, novelty, embedding.copy(), thumbnail.astype(np.float16))
            for case, (expected_error, novelty), embedding, thumbnail in zip(*columns, strict=True)
        ]

    def _write_selection(self, candidates: Sequence[_Candidate]) -> None:
        roles = get_known_roles([candidate.case for candidate in candidates], self.manifest)
        is_labeled = [role.image is not None for role in roles]
        selection = iterate_selection(
            torch.from_numpy(np.stack([candidate.embedding for candidate in candidates])),
            torch.from_numpy(np.stack([candidate.thumbnail for candidate in candidates])),
            torch.tensor([candidate.compute_weight() for candidate in candidates]),
            torch.tensor(is_labeled),
        )
        rows = [
            {
                "case": candidates[index].case.name,
                "gain": gain,
                "expected_error": candidates[index].expected_error,
                "novelty": candidates[index].novelty,
                "path": str(candidates[index].case.images[0]),
            }
            for index, gain in islice(selection, self.count)
        ]
        if not rows:
            raise UserError("dataset_dir: every image is in the model's dataset already. Provide unlabelled images.")
        path = self.output_directory / "cases.csv"
        write_csv(path, rows)
        logger.info("Selected %d of %d unlabelled images: %s", len(rows), is_labeled.count(False), path)
        if len(rows) < self.count:
            logger.warning("count=%d was not reached: the other images are labelled or near-duplicates.", self.count)

    def _list_problems(self) -> list[str]:
        problems = [problem for _, error in self.dataloader.failures for problem in error.problems]
        return problems + [
            f"{case.images[0]}: is a whole slide, which select does not accept. Export its regions as images."
            for case in self.dataloader.slides
        ]

    def run(self) -> None:
        with create_selection_directory(self.output_directory).use(self.overwrite):
            local_candidates = [candidate for batch in self.dataloader for candidate in self._create_candidates(batch)]
            # The order of the pool must not depend on the ranks, since it determines the sample of references.
            candidates = sorted(distributed.gather_shards(local_candidates), key=lambda candidate: candidate.case.name)
            problems = distributed.gather_shards(self._list_problems())
            if candidates:
                distributed.run_on_rank_zero(lambda: self._write_selection(candidates))
        if problems:
            raise UserError(*problems)
