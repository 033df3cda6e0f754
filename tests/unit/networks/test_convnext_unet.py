import pytest
import torch

from evseg.bundle import group_parameters, initialize_network
from evseg.networks import ConvNeXtUNet, ResNetUNet
from evseg.networks.features import find_encoder_stages

TINY_ARGUMENTS = {"out_channels": 2, "widths": [4, 6, 8, 10], "decoder_widths": [4] * 4}


def create_network(in_channels=3):
    return ConvNeXtUNet(in_channels=in_channels, depths=[1] * 4, **TINY_ARGUMENTS).eval()


def test_novelty_finds_each_encoder_stage():
    stages = find_encoder_stages(create_network(), torch.zeros(1, 3, 64, 96))
    assert list(stages.values()) == [(stride, stride) for stride in (2, 4, 8, 16, 32)]


def test_linear_and_color_weights_initialize_a_grayscale_encoder(tmp_path):
    source = create_network()
    weights = {key: value.squeeze() if ".mlp." in key else value for key, value in source.encoder.state_dict().items()}
    torch.save(weights, tmp_path / "encoder.pt")
    network = initialize_network(create_network(1), device="cpu", pretrained=tmp_path / "encoder.pt")
    image = torch.randn(1, 1, 32, 32)
    expected = source.encoder.stages[0](source.encoder.stem(image.expand(-1, 3, -1, -1)))
    torch.testing.assert_close(network.encoder.stages[0](network.encoder.stem(image)), expected, atol=1e-4, rtol=0)
    assert torch.equal(
        network.encoder.stages[3].blocks[0].mlp.fc1.weight, source.encoder.stages[3].blocks[0].mlp.fc1.weight
    )


@pytest.mark.parametrize(
    ("is_convnext", "pretrained", "expected_encoder_rate"), [(True, "auto", 0.15), (True, "", 1), (False, "auto", 1)]
)
def test_only_a_pretrained_convnext_has_a_lower_learning_rate(is_convnext, pretrained, expected_encoder_rate):
    network = create_network() if is_convnext else ResNetUNet(in_channels=3, **TINY_ARGUMENTS)
    optimizer = torch.optim.SGD(group_parameters(network, learning_rate=1, pretrained=pretrained), lr=1)
    rates = {parameter: group["lr"] for group in optimizer.param_groups for parameter in group["params"]}
    for name, parameter in network.named_parameters():
        assert rates[parameter] == (expected_encoder_rate if name.startswith("encoder.") else 1)
