"""Checkpoints a run between epochs, and resumes from the last checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events

from evseg.handlers.finite_loss import FiniteLossHandler
from evseg.utils import distributed
from evseg.utils.files import FORMAT_VERSION, check_format_version, read_tensors, write_tensors
from evseg.utils.logging import logger

RESUME_DIRECTORY = Path("resume")
CHECKPOINT_PATH = RESUME_DIRECTORY / "state.pt"


class Resume:
    """Maintains ``resume/state.pt``: the state of each part, the epoch, and each rank's random state.

    An epoch is saved when the next one starts, so the order of handlers does not matter. This handler attaches a
    :class:`FiniteLossHandler`, so a diverged epoch never replaces the checkpoint.

    Args:
        output_dir: the run's directory.
        parts: by name, every object with a ``state_dict``: network, optimizer, controller and history.
        every: epochs between checkpoints.
    """

    def __init__(self, *, output_dir: Path | str, parts: Mapping[str, Any], every: int = 1) -> None:
        self.path = Path(output_dir) / CHECKPOINT_PATH
        self.parts = parts
        self.every = every
        self._saved_epoch = 0

    def attach(self, engine: Engine) -> None:
        FiniteLossHandler().attach(engine)
        engine.add_event_handler(Events.STARTED, self._load_checkpoint)
        engine.add_event_handler(Events.EPOCH_STARTED, self._save_previous_epoch)
        engine.add_event_handler(Events.COMPLETED, lambda: self._save_checkpoint(engine, engine.state.epoch))

    def _save_previous_epoch(self, engine: Any) -> None:
        if (engine.state.epoch - 1) % self.every == 0:
            self._save_checkpoint(engine, engine.state.epoch - 1)

    def _save_checkpoint(self, engine: Any, epoch: int) -> None:
        if epoch <= self._saved_epoch:
            return
        device = engine.state.device
        random_states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
        state = {"format": FORMAT_VERSION, "epoch": epoch, "random": distributed.all_gather_object(random_states)}
        if distributed.get_rank() == 0:
            write_tensors(self.path, state | {name: part.state_dict() for name, part in self.parts.items()})
        self._saved_epoch = epoch

    def _load_checkpoint(self, engine: Any) -> None:
        # Only rank 0 reads the file: other ranks may be on machines with separate disks.
        state = distributed.run_on_rank_zero(lambda: read_tensors(self.path) if self.path.exists() else None)
        if state is None:
            return
        check_format_version(state["format"], self.path)
        for name, part in self.parts.items():
            part.load_state_dict(state[name])
        cpu_state, *cuda_states = state["random"][distributed.get_rank() % len(state["random"])]
        torch.set_rng_state(cpu_state)
        if cuda_states and engine.state.device.type == "cuda":
            torch.cuda.set_rng_state(cuda_states[0], engine.state.device)
        self._saved_epoch = engine.state.epoch = state["epoch"]
        engine.state.iteration = state["epoch"] * engine.state.epoch_length
        logger.info("Resuming after epoch %d.", state["epoch"])
