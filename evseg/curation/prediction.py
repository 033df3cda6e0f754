"""The evaluator that ``select`` and ``audit`` share."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn

from evseg.calibration.stored import Calibration
from evseg.engines import Evaluator
from evseg.networks.heads import SoftmaxHead
from evseg.plan import Plan
from evseg.transforms.postprocessing import EvidentialActivationsd


def create_evaluator(
    network: nn.Module, inferer: Callable[..., Tensor], head: SoftmaxHead, calibration: Calibration, plan: Plan
) -> Evaluator:
    """Its ``predict`` returns each case's maps in the file's geometry or, for a classifier, the batch's logits."""
    activations = EvidentialActivationsd("pred", head=head, calibration=calibration, plan=plan)
    postprocessing = activations if plan.task == "segmentation" else None
    return Evaluator(next(network.parameters()).device, (), network, inferer=inferer, postprocessing=postprocessing)
