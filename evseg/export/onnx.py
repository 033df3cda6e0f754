"""Export of a calibrated model as an ONNX graph."""

from __future__ import annotations

from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor, nn

from evseg.calibration.stored import Calibration
from evseg.networks.heads import SoftmaxHead
from evseg.plan import Plan
from evseg.utils.errors import UserError, require_extra
from evseg.utils.files import write_bytes

OUTPUT_NAMES = ("probability", "confidence", "uncertainty", "review")


class _CalibratedNetwork(nn.Module):
    def __init__(self, network: nn.Module, head: SoftmaxHead, calibration: Calibration, novelty: bool) -> None:
        super().__init__()
        assert calibration.review is not None
        self.network = network
        self.head = head
        self.has_novelty_output = novelty
        self.calibration = calibration
        self.review = calibration.review

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        opinion = self.calibration(self.head, self.network(image))
        outputs = (opinion.probability, opinion.confidence, opinion.uncertainty, self.review.compute_mask(opinion))
        return (*outputs, opinion.novelty) if self.has_novelty_output and opinion.novelty is not None else outputs


def write_onnx(
    path: Path, network: nn.Module, *, head: SoftmaxHead, calibration: Calibration, plan: Plan, novelty: bool = False
) -> None:
    """Write a graph from one preprocessed ``image``, ``(1, channel, *spatial)``, to :data:`OUTPUT_NAMES` at that size.

    The graph makes one forward pass, so ``calibration`` must have been fitted without test-time augmentation.
    The spatial axes are dynamic; a ``DynUNet`` requires multiples of its strides. The outputs include the
    novelty discount, and ``novelty`` adds that map as a fifth output.
    """
    if novelty and calibration.novelty_channel is None:
        raise UserError("novelty=True requires a bundle with a feature density. Run evseg calibrate to fit one.")
    with require_extra("onnx"):
        import onnxscript  # noqa: F401

    example_input = torch.zeros(1, plan.channels, *(2 * size for size in plan.patch))
    model = _CalibratedNetwork(deepcopy(network).cpu(), head, calibration, novelty).eval()
    dynamic_axes = dict.fromkeys(range(2, example_input.ndim), torch.export.Dim.DYNAMIC)
    program = torch.onnx.export(
        model,
        (example_input,),
        input_names=["image"],
        output_names=(*OUTPUT_NAMES, "novelty") if novelty else OUTPUT_NAMES,
        dynamic_shapes=(dynamic_axes,),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    write_bytes(path, program.model_proto.SerializeToString())
