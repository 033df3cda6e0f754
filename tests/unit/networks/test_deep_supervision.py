from copy import deepcopy

import pytest
import torch

from evseg.networks import build_network
from evseg.networks.deep_supervision import compute_deep_supervision_loss
from evseg.networks.features import find_encoder_stages
from evseg.plan import Plan

RESNET_WIDTHS = {"widths": [4] * 4, "decoder_widths": [4] * 4}


@pytest.mark.parametrize(
    ("settings", "widths"),
    [
        ({"patch": [16, 16, 8], "strides": [[2, 2, 1], [2, 2, 2], [2, 2, 2]]}, {"filters": [4, 5, 6, 7]}),
        ({"patch": [40, 64], "architecture": "resnet_unet"}, RESNET_WIDTHS),
        ({"patch": [40, 1, 64], "architecture": "resnet_unet", "slice_axis": 1}, RESNET_WIDTHS),
    ],
)
def test_only_training_returns_the_coarser_outputs(settings, widths):
    plan = Plan(preset="gpu", channels=1, class_names=["a", "b"], mean=[0], std=[1], **settings)
    network = build_network(plan, **widths)
    images = torch.randn(2, 1, *plan.patch)
    outputs = network(images)
    assert outputs.shape == (2, 3, 2, *plan.patch)
    compute_deep_supervision_loss(lambda logits: logits.square().mean(), outputs).backward()
    assert all(parameter.grad is not None for parameter in network.parameters())

    network = deepcopy(network).eval()
    reference = build_network(plan, supervision_heads=0, **widths).eval()
    assert not reference.load_state_dict(network.state_dict(), strict=False).missing_keys
    torch.testing.assert_close(network(images), reference(images))
    torch.testing.assert_close(torch.jit.script(network)(images), reference(images))
    assert [*find_encoder_stages(network, images).values()] == [*find_encoder_stages(reference, images).values()]


def test_each_coarser_output_has_half_the_weight():
    assert compute_deep_supervision_loss(torch.mean, torch.tensor([[7.0, 14.0, 28.0]])) == pytest.approx(12)
