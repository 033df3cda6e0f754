"""``train --folds``: trains a member for each fold, scores them out of fold, and distils them into the final model."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from monai.bundle import ConfigParser
from monai.engines import Trainer
from torch import Tensor, nn

from evseg.bundle.initialize import prepare_run
from evseg.bundle.load import get_member_directory, load_member_networks
from evseg.bundle.members import create_members
from evseg.bundle.outputs import FOLD_CASES_PATH, FOLD_METRICS_PATH
from evseg.bundle.running_config import RunningConfig
from evseg.calibration.calibrator import Member
from evseg.data.datasets import CachedCaseDataset
from evseg.data.folds import assign_folds
from evseg.data.loaders import FullImageLoader
from evseg.data.manifest import Manifest
from evseg.data.split import Split
from evseg.engines import Evaluator
from evseg.handlers import MetricsHandler
from evseg.handlers.distillation import DistillationHandler
from evseg.plan import PlanLike
from evseg.utils import distributed
from evseg.utils.errors import UserError
from evseg.utils.files import write_csv, write_json
from evseg.utils.logging import format_metrics, logger

_LOGGED_METRICS = ("cases", "iou", "dice", "ece", "mue")


class CrossValidation:
    """The steps that :class:`TrainingWorkflow` adds for ``folds``. Each member is a run of the same config.

    Args:
        running_config: set by :func:`initialize`.
        folds: the number of folds.
        split: its training cases are divided.
        seed: seed of that draw.
        parent_manifest: manifest of the ``start_from`` bundle.
        data: the preprocessed cases, which the members share.
        plan: the members share it too.
        inferer: applies a member to a held-out case.
        training_inferer: applies a member to a training batch.
        scores: computes the out-of-fold metrics.
        distillation_weight: the fraction of the final model's loss that fits the members instead of the labels.
    """

    def __init__(
        self,
        *,
        running_config: RunningConfig,
        folds: int,
        split: Split,
        seed: int,
        parent_manifest: Manifest | None,
        data: CachedCaseDataset,
        plan: PlanLike,
        inferer: Callable[..., Tensor],
        training_inferer: Callable[..., Tensor],
        scores: MetricsHandler,
        distillation_weight: float = 0.5,
    ) -> None:
        if not 0 <= distillation_weight <= 1:
            raise UserError(f"distillation_weight must be from 0 to 1; got {distillation_weight}.")
        self.running_config = running_config
        self.folds = assign_folds(split, folds, seed, parent_manifest)
        self.split = split
        self.data = data
        self.plan = plan
        self.inferer = inferer
        self.training_inferer = training_inferer
        self.scores = scores
        self.distillation_weight = distillation_weight
        self.networks: list[nn.Module] = []
        self._fold_indices = {case.name: index for index, cases in enumerate(self.folds) for case in cases}
        self._metrics: dict[str, Any] = {}

    def _train_member(self, index: int) -> None:
        logger.info("Training the member with fold=%d of folds=%d.", index, len(self.folds))
        config = self.running_config.invocation | {"fold": index, "overwrite": False}
        parser = ConfigParser(config)
        shared = {"split": self.split, "plan": self.plan, "data": self.data}
        prepare_run(parser, config, self.running_config.config, shared)
        parser.get_parsed_content("workflow").run()

    def train_members(self, output_directory: Path, network: nn.Module) -> None:
        """Train the members that are not finished, each on one rank, and load all into copies of ``network``."""
        random_state = torch.get_rng_state()  # so that the final model does not depend on which members were finished
        distributed.map_on_ranks(self._train_member, range(len(self.folds)))
        torch.set_rng_state(random_state)
        directories = [get_member_directory(output_directory, index) for index in range(len(self.folds))]
        self.networks = load_member_networks(network, directories)

    def prepare_distillation(self, trainer: Trainer, network: nn.Module) -> None:
        """Initialize ``network`` with the first member's weights, and add the members to its loss."""
        network.load_state_dict(self.networks[0].state_dict())
        DistillationHandler(
            teachers=self.networks,
            head=self.scores.head,
            inferer=self.training_inferer,
            weight=self.distillation_weight,
        ).attach(trainer)
        logger.info("Distilling the %d members into one model.", len(self.networks))

    def get_members(self) -> list[Member]:
        """Return each member with the held-out cases that calibration uses."""
        return create_members(self.networks, self.folds, self.data, self.plan)

    def score_members(self) -> None:
        """Score each case with the member that did not train on it."""
        dataset = self.data.get_subset([case for cases in self.folds for case in cases])
        loader = FullImageLoader(dataset=dataset, plan=self.plan)
        device = next(self.networks[0].parameters()).device
        evaluator = Evaluator(device, loader, self.networks[0], inferer=self.inferer, val_handlers=[self.scores])

        @evaluator.on(Events.ITERATION_STARTED)
        def select_member(engine: Any) -> None:
            engine.network = self.networks[self._fold_indices[engine.state.batch["names"][0]]]

        evaluator.run()
        self._metrics = evaluator.state.metrics
        logger.info("Out of fold: %s", format_metrics(self._metrics, _LOGGED_METRICS))

    def write_scores(self, output_directory: Path) -> None:
        rows = [row | {"fold": self._fold_indices[row["case"]]} for row in self.scores.get_rows()]
        write_csv(output_directory / FOLD_CASES_PATH, rows)
        write_json(output_directory / FOLD_METRICS_PATH, self.scores.create_report(self._metrics))
