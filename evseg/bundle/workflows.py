"""The two workflows that turn an output directory into a trained bundle."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
from monai.engines import Trainer
from torch import Tensor, nn

from evseg.bundle.backends import fit_int8_backend
from evseg.bundle.config_tree import MISSING, Config, ConfigPath, find_edits, format_id, get_value, parse_id
from evseg.bundle.cross_validation import CrossValidation
from evseg.bundle.external import EXTERNAL_DIRECTORY
from evseg.bundle.load import INT8_GRAPH_PATH, WEIGHTS_PATH, read_step_configs
from evseg.bundle.migrate import list_user_paths
from evseg.bundle.outputs import create_bundle_directory, is_resume_file, remove_members, remove_model
from evseg.bundle.run_state import RUN_STATE_PATH, create_run_state, list_user_settings
from evseg.bundle.running_config import RunningConfig
from evseg.bundle.save import (
    copy_file,
    create_metadata,
    create_step_configs,
    read_metadata,
    render_model_card,
    resolve_derived_ids,
    write_bundle,
)
from evseg.bundle.templates import MODEL_IDS
from evseg.calibration import Calibrator
from evseg.calibration.calibrator import Member
from evseg.data.manifest import MANIFEST_PATH, ROLES, Manifest, create_manifest
from evseg.data.split import Split, restore_split
from evseg.export.plots import plot_history
from evseg.handlers import History
from evseg.plan import PlanLike, parse_plan
from evseg.utils import distributed
from evseg.utils.errors import UserError
from evseg.utils.files import read_json, write_bytes, write_json, write_tensors, write_text
from evseg.utils.logging import logger
from evseg.utils.output_directory import OutputDirectory

_VERSION_DEPENDENT_PATHS = (("plan", "mean"), ("plan", "std"), ("plan", "nrrd_orientation"))
"""Values that another version may derive differently from the same data, as by another draw of the split."""


def _check_no_model(directory: Path, overwrite: bool) -> None:
    for path, description in ((WEIGHTS_PATH, "a finished model"), (RUN_STATE_PATH, "an unfinished training run")):
        if (directory / path).exists() and not overwrite:
            raise UserError(
                f"output_dir: {directory} contains {description}. Choose another directory, or use --overwrite true."
            )


class TrainingWorkflow:
    """Trains, calibrates and writes the bundle. It replaces a finished model only with ``overwrite``.

    Args:
        running_config: set by :func:`initialize`.
        output_dir: becomes the bundle.
        trainer: has a :class:`Resume` handler for the same directory.
        network: the network that it trains.
        history: its history handler.
        calibrator: runs after training.
        plan: stored in the configs in place of the planner.
        split: the roles of the cases.
        parent_manifest: manifest of the ``start_from`` bundle.
        overwrite: whether a finished model may be replaced.
        half_weights: store the weights in float16. The calibration is fitted to the rounded weights.
        cross_validation: trains the members from which the model is distilled; None for a single training.
    """

    def __init__(
        self,
        *,
        running_config: RunningConfig,
        output_dir: Path | str,
        trainer: Trainer,
        network: nn.Module,
        history: History,
        calibrator: Calibrator,
        plan: PlanLike,
        split: Split,
        parent_manifest: Manifest | None = None,
        overwrite: bool = False,
        half_weights: bool = False,
        cross_validation: CrossValidation | None = None,
    ) -> None:
        self.running_config = running_config
        self.directory = Path(output_dir)
        self.trainer = trainer
        self.network = network
        self.history = history
        self.calibrator = calibrator
        self.plan = parse_plan(plan)
        self.split = split
        self.parent_manifest = parent_manifest
        self.overwrite = overwrite
        self.half_weights = half_weights
        self.cross_validation = cross_validation
        self._outputs = create_bundle_directory(self.directory)

    def _list_differences(self, config: Config, manifest: Manifest) -> list[str]:
        """Return the settings and data in which the model in the directory differs from this run.

        A default that has changed since a format-1 model was trained is no difference.
        """
        stored_path = self.directory / "configs/train.json"
        if not stored_path.is_file():
            return ["configs/train.json"]
        stored_config = read_step_configs(self.directory)["train"]
        current_paths = map(parse_id, list_user_settings(self.running_config.config))
        differences: set[ConfigPath] = set()
        for path in (("plan",), ("evseg",), *current_paths, *list_user_paths(read_json(stored_path))):
            differences.update(find_edits(get_value(stored_config, path), get_value(config, path), path))
        differences -= {
            path for path in _VERSION_DEPENDENT_PATHS if get_value(self.running_config.config, path) is MISSING
        }
        if self.running_config.is_nested:  # it may have been lowered to resume another member
            differences.discard(("learning_rate",))
        stored = read_json(self.directory / MANIFEST_PATH)
        has_new_images = not manifest["fingerprints"].keys() <= stored["fingerprints"].keys()
        is_same_data = stored == manifest or (
            not has_new_images and restore_split(self.split.get_cases(ROLES), stored) is not None
        )
        if stored.get("start_from") != manifest.get("start_from"):
            differences.add(("start_from",))
        names = sorted(map(format_id, differences))
        return names if is_same_data else ["images or labels", *names]

    def _is_finished(self, config: Config, manifest: Manifest) -> bool:
        """Return whether the directory already holds this run's model. Another model is refused."""
        if self.overwrite or self.running_config.replaces_model or not (self.directory / WEIGHTS_PATH).exists():
            return False
        if differences := self._list_differences(config, manifest):
            raise UserError(
                f"output_dir: {self.directory} contains a finished model with other settings, images or labels. "
                f"It differs in: {', '.join(differences)}. "
                "Choose another directory, or use --overwrite true to retrain."
            )
        return True

    def _start_run(self, derived: Config) -> None:
        """Called under the lock. Another run may have used the directory while this one read its data."""
        if self.running_config.is_resumed:
            return
        _check_no_model(self.directory, self.overwrite)
        self._outputs.remove_files(is_resume_file)
        if self.overwrite:
            remove_members(self.directory)
        state = create_run_state(self.running_config, derived, self.split, (self.directory / WEIGHTS_PATH).exists())
        write_json(self.directory / RUN_STATE_PATH, state)

    def _finalize_weights(self) -> dict[str, Tensor]:
        """Return the weights to store, and load them on every rank. Rank 0's batch-norm statistics are kept."""
        weights = {key: value.detach().cpu().contiguous() for key, value in self.network.state_dict().items()}
        if self.half_weights:
            limit = torch.finfo(torch.float16).max
            weights |= {
                key: value.half() for key, value in weights.items() if value.ndim > 1 and value.abs().max() < limit
            }
        weights = distributed.run_on_rank_zero(lambda: weights)
        self.network.load_state_dict(weights)
        return weights

    def run(self) -> None:
        derived = resolve_derived_ids(self.running_config.config, self.plan)
        model_ids = (*MODEL_IDS, "balance")
        configs = create_step_configs(self.running_config.bundle_root, self.running_config.config | derived, model_ids)
        manifest = create_manifest(self.split, self.parent_manifest)
        if self.running_config.parent_name:
            manifest["start_from"] = self.running_config.parent_name
        if distributed.run_on_rank_zero(lambda: self._is_finished(configs["train"], manifest)):
            if self.running_config.is_resumed:  # it was killed before it had removed its checkpoint
                with self._outputs.use():
                    distributed.run_on_rank_zero(lambda: self._outputs.remove_files(is_resume_file))
            logger.info("%s already contains this run's model. Use --overwrite true to retrain it.", self.directory)
            return
        with self._outputs.use(self.overwrite):
            distributed.run_on_rank_zero(lambda: self._start_run(derived))
            self._train_and_save(configs, manifest)
        logger.info("Trained bundle: %s", self.directory)

    def _train_and_save(self, configs: dict[str, Config], manifest: Manifest) -> None:
        cross_validation = self.cross_validation
        if cross_validation is not None:
            cross_validation.train_members(self.directory, self.network)
            cross_validation.score_members()
            cross_validation.prepare_distillation(self.trainer, self.network)
        self.trainer.run()
        weights = self._finalize_weights()
        calibrations = self.calibrator.fit(() if cross_validation is None else cross_validation.get_members())
        density = distributed.run_on_rank_zero(self.calibrator.fit_density)

        def write_files() -> None:
            metadata = create_metadata(self.running_config.bundle_root, self.plan, self.history.rows[-1])
            remove_model(self._outputs, keep_run=True)
            if cross_validation is not None:
                cross_validation.write_scores(self.directory)
            plot_history(self.directory / "history.png", self.history.rows)
            write_bundle(
                self.directory,
                configs=configs,
                metadata=metadata,
                manifest=manifest,
                calibrations=calibrations,
                density=density,
            )
            write_text(self.directory / "docs/README.md", render_model_card(metadata, manifest))
            write_tensors(self.directory / WEIGHTS_PATH, weights)
            self._outputs.remove_files(is_resume_file)

        distributed.run_on_rank_zero(write_files)


class CalibrationWorkflow:
    """Writes a copy of the running bundle with new calibrations.

    Args:
        running_config: set by :func:`initialize`.
        output_dir: becomes the new bundle.
        calibrator: holds the new cases.
        split: the roles of those cases. They are added to the manifest, so that they are never evaluated.
        parent_manifest: the running bundle's manifest.
        overwrite: whether a model in ``output_dir`` may be replaced.
        members: of the running bundle's cross-validation. Their out-of-fold predictions replace the validation cases.
    """

    def __init__(
        self,
        *,
        running_config: RunningConfig,
        output_dir: Path | str,
        calibrator: Calibrator,
        split: Split,
        parent_manifest: Manifest | None = None,
        overwrite: bool = False,
        members: Sequence[Member] = (),
    ) -> None:
        self.running_config = running_config
        self.directory = Path(output_dir)
        self.calibrator = calibrator
        self.manifest = create_manifest(split, parent_manifest)
        self.overwrite = overwrite
        self.members = members

    def run(self) -> None:
        source = self.running_config.bundle_root
        if self.directory.resolve() == source.resolve():
            raise UserError(f"output_dir: {self.directory} is the source bundle. Choose a new directory.")
        distributed.run_on_rank_zero(lambda: _check_no_model(self.directory, self.overwrite))
        external_paths = filter(Path.is_file, (source / EXTERNAL_DIRECTORY).rglob("*"))
        source_paths = (*source.glob("docs/*.*"), *source.glob("history.*"), *external_paths, source / WEIGHTS_PATH)
        copied_names = [path.relative_to(source).as_posix() for path in source_paths]
        outputs = create_bundle_directory(self.directory, copied_names)
        with outputs.use(self.overwrite, lambda: _check_no_model(self.directory, self.overwrite)):
            self._calibrate_and_save(outputs, copied_names)
        logger.info("Calibrated bundle: %s", self.directory)

    def _calibrate_and_save(self, outputs: OutputDirectory, copied_names: Sequence[str]) -> None:
        source = self.running_config.bundle_root
        config = self.running_config.config
        has_int8 = config.get("precision") == "int8"  # it adds a model, and does not become the copy's default
        configs = create_step_configs(source, config | ({"precision": "auto"} if has_int8 else {}), MODEL_IDS)
        calibrations = self.calibrator.fit(self.members, include_ensemble=False)
        density = distributed.run_on_rank_zero(self.calibrator.fit_density)
        if has_int8:
            layers = list(density.layers) if density else []
            graph, int8_calibrations = fit_int8_backend(self.calibrator, layers, self.members)
            calibrations += int8_calibrations

        def write_files() -> None:
            metadata = read_metadata(source)
            remove_model(outputs, keep_run=False)
            write_bundle(
                self.directory,
                configs=configs,
                metadata=metadata,
                manifest=self.manifest,
                calibrations=calibrations,
                density=density,
            )
            if has_int8:
                write_bytes(self.directory / INT8_GRAPH_PATH, graph)
            for name in copied_names:
                copy_file(source / name, self.directory / name)

        distributed.run_on_rank_zero(write_files)
