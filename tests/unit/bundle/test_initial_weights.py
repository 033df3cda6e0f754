from unittest.mock import Mock

import pytest
import torch
from helpers import read_weights
from monai.networks.nets import SegResNetDS

from evseg.bundle import initialize_network, pretrained
from evseg.networks import ConvNeXtUNet
from evseg.utils.errors import UserError
from evseg.utils.resources import SHIPPED_MODEL


@pytest.mark.parametrize(("channel_count", "expected_call_count"), [(3, 0), (1, 1)])
def test_pretrained_weights_are_read_only_if_the_parent_lacks_encoder_tensors(
    channel_count, expected_call_count, monkeypatch
):
    load_encoder = Mock()
    monkeypatch.setattr(pretrained, "load_pretrained_encoder", load_encoder)
    network = ConvNeXtUNet(in_channels=channel_count, out_channels=3)
    initialize_network(network, device="cpu", pretrained="encoder", frozen_layers=["stem"], start_from=SHIPPED_MODEL)
    assert load_encoder.call_count == expected_call_count
    assert torch.equal(network.encoder.stem[1].weight, read_weights(SHIPPED_MODEL)["encoder.stem.1.weight"])
    assert not network.encoder.stem[1].weight.requires_grad


@pytest.mark.parametrize("channel_count", [2, 4])
def test_output_layer_with_one_channel_more_or_fewer_keeps_the_others(channel_count):
    network = ConvNeXtUNet(in_channels=3, out_channels=channel_count)
    initialize_network(network, device="cpu", start_from=SHIPPED_MODEL)
    shared_count = min(channel_count, 3)
    for key in ("logits.weight", "logits.bias"):
        expected = read_weights(SHIPPED_MODEL)[key][:shared_count].float()
        assert torch.equal(network.state_dict()[key][:shared_count], expected)


def test_auto_leaves_an_unknown_encoder_trainable_and_downloads_nothing(monkeypatch):
    monkeypatch.setattr(pretrained, "load_pretrained_encoder", Mock(side_effect=AssertionError))
    network = SegResNetDS(spatial_dims=2, init_filters=4)
    initialize_network(network, device="cpu", pretrained="auto", frozen_layers=None)
    assert all(parameter.requires_grad for parameter in network.parameters())


def test_unknown_frozen_layer_is_refused_with_the_valid_names():
    network = ConvNeXtUNet(in_channels=3, out_channels=3)
    with pytest.raises(UserError, match=r"no layer 'layer1'\. It has stem, stages"):
        initialize_network(network, device="cpu", pretrained="auto", frozen_layers=["layer1"], start_from=SHIPPED_MODEL)
