"""MONAI's supervised trainer, for whole batches of plain tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import SupervisedTrainer
from monai.inferers import SimpleInferer
from torch import Tensor, nn

from evseg.data.loaders import SeededLoader
from evseg.engines.decollation import requires_decollation
from evseg.inferers.cuda_graph import CudaGraphInferer
from evseg.networks.deep_supervision import compute_deep_supervision_loss
from evseg.utils import distributed


class Trainer(SupervisedTrainer):
    """Accepts the arguments of ``SupervisedTrainer``. Under ``torchrun`` it uses ``DistributedDataParallel``.

    Batches are decollated only for a ``postprocessing``, or for a handler or metric of MONAI. If ``loss_function``
    has ``target_keys``, those entries of the batch are passed to it as keyword arguments. Stacked
    :mod:`deep supervision <evseg.networks.deep_supervision>` outputs get one loss each.

    Args:
        cuda_graph: on a single GPU, replay the network as a CUDA graph. Disable it for data-dependent control flow.
    """

    def __init__(
        self,
        device: torch.device | str,
        max_epochs: int,
        train_data_loader: Iterable[Any],
        network: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_function: Callable[..., Tensor],
        *,
        cuda_graph: bool = True,
        **kwargs: Any,
    ) -> None:
        has_static_batches = isinstance(train_data_loader, SeededLoader)
        if distributed.get_world_size() > 1:
            network = nn.parallel.DistributedDataParallel(network)
        elif cuda_graph and has_static_batches and torch.device(device).type == "cuda":
            kwargs["inferer"] = CudaGraphInferer(kwargs.get("inferer") or SimpleInferer())
        defaults: dict[str, Any] = {
            "non_blocking": True,
            "optim_set_to_none": True,
            "decollate": requires_decollation(kwargs),
        }
        self._loss = loss_function
        super().__init__(
            device, max_epochs, train_data_loader, network, optimizer, self._compute_loss, **defaults | kwargs
        )
        self.logger.disabled = True  # ignite would log each exception before raising it
        if isinstance(train_data_loader, SeededLoader):
            self.add_event_handler(Events.EPOCH_STARTED, lambda: train_data_loader.set_epoch(self.state.epoch))

    def _compute_loss(self, logits: Tensor, label: Tensor) -> Tensor:
        target_keys = getattr(self._loss, "target_keys", ())
        targets = {key: self.state.batch[key].to(self.state.device, non_blocking=True) for key in target_keys}
        if not (isinstance(logits, Tensor) and logits.ndim > self.state.output["image"].ndim):
            return self._loss(logits, label, **targets)
        self.state.output["pred"] = logits[:, 0]  # handlers see only the final logits of deep supervision
        return compute_deep_supervision_loss(lambda output: self._loss(output, label, **targets), logits)
