"""Selects the implementation of a trained network for evaluation and inference, and fits the int8 one."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import torch
from monai.transforms import CenterSpatialCrop
from torch import Tensor, nn

from evseg.bundle.load import INT8_GRAPH_PATH, get_stored_path, load_calibrations
from evseg.calibration import Calibration, Calibrator
from evseg.calibration.calibrator import Member
from evseg.engines.evaluator import predict_logits
from evseg.inferers.acceleration import accelerate_network
from evseg.inferers.ensemble import Ensemble
from evseg.inferers.int8 import Int8Network, quantize_network
from evseg.inferers.sliding_window import FlipSlidingWindowInferer
from evseg.utils import distributed
from evseg.utils.errors import UserError
from evseg.utils.logging import logger

_MAX_RANGE_CASES = 16
_RANGE_CROP_PATCHES = 2
"""Activation ranges are measured on the central part of each case, of this many patches along each axis."""


def _check_int8_support(network: nn.Module) -> None:
    if isinstance(network, Ensemble):
        raise UserError("precision=int8 runs the bundle's single model, so it cannot be combined with ensemble=true.")
    if not next(network.parameters()).is_cpu:
        raise UserError("precision=int8 runs only on the CPU. Add --device cpu.")


def select_backend(network: nn.Module, *, bundle_root: Path | str, precision: str) -> nn.Module:
    """Return the module that computes the logits of a trained ``network`` fastest at this ``precision``."""
    if precision == "int8":
        _check_int8_support(network)
        path = get_stored_path(bundle_root, INT8_GRAPH_PATH)
        if not (path.is_file() and any(calibration.is_int8 for calibration in load_calibrations(bundle_root))):
            raise UserError(
                f"{bundle_root}: has no int8 model, which precision=int8 requires. Write a copy that has one with: "
                f"evseg calibrate DATA -m {bundle_root} --precision int8"
            )
        return Int8Network(path.read_bytes(), getattr(network, "accepts_any_size", False))
    if isinstance(network, Ensemble):
        return Ensemble(map(accelerate_network, network.members))
    return accelerate_network(network)


def fit_int8_backend(
    calibrator: Calibrator, layers: Sequence[str], members: Sequence[Member] = ()
) -> tuple[bytes, list[Calibration]]:
    """Return the int8 graph of the calibrator's network, with ``layers`` as further outputs, and its calibrations.

    ``members`` are as for :meth:`Calibrator.fit`.
    """
    network, inferer = calibrator.network, calibrator.inferer
    _check_int8_support(network)
    if not isinstance(inferer, FlipSlidingWindowInferer) or inferer.roi_size is None:
        raise UserError("precision=int8 requires evseg's FlipSlidingWindowInferer with a roi_size.")
    crop = CenterSpatialCrop([_RANGE_CROP_PATCHES * size for size in inferer.roi_size])
    local_batches = islice(chain(calibrator.validation, *(member.held_out for member in members)), _MAX_RANGE_CASES)
    crops = [crop(batch["image"][0]).as_subclass(Tensor)[None].clone() for batch in local_batches]
    batches = [{"image": image} for image in islice(distributed.gather_shards(crops), _MAX_RANGE_CASES)]

    def predict_classes(model: nn.Module) -> Tensor:
        outputs = predict_logits(batches, model, inferer.with_flips(False))
        return torch.cat([calibrator.head(logits).prediction.flatten() for logits, _ in outputs])

    windows: list[Tensor] = []
    with network.register_forward_pre_hook(lambda _, inputs: windows.append(inputs[0])):
        expected = predict_classes(network)
    graph = distributed.run_on_rank_zero(lambda: quantize_network(network, windows, layers))
    int8_calibrator = copy(calibrator)
    int8_calibrator.network = Int8Network(graph, getattr(network, "accepts_any_size", False))
    agreement = float((predict_classes(int8_calibrator.network) == expected).double().mean())
    logger.info("int8: its mask equals that of float32 on %.2f%% of the calibration pixels.", 100 * agreement)
    calibrations = int8_calibrator.fit(members, include_ensemble=False)
    return graph, [replace(calibration, is_int8=True) for calibration in calibrations]
