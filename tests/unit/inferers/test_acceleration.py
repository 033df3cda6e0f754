import pytest
import torch

from evseg.inferers.acceleration import WinogradConv2d, accelerate_network
from evseg.networks import ConvNeXtUNet, ResNetUNet
from evseg.networks.features import find_encoder_stages, hook_layers


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(1, 5, 8, 8), (3, 5, 9, 14), (2, 5, 1, 37)])
def test_winograd_equals_direct_convolution(shape, bias):
    torch.manual_seed(0)
    convolution = torch.nn.Conv2d(5, 7, 3, padding=1, bias=bias)
    inputs = torch.randn(shape)
    expected = convolution(inputs)
    convolution.forward = None
    torch.testing.assert_close(WinogradConv2d(convolution)(inputs), expected, atol=2e-5, rtol=0)


def test_accelerated_copy_has_equal_logits_and_leaves_the_network_unchanged():
    torch.manual_seed(0)
    network = ResNetUNet(in_channels=3, out_channels=2, widths=(8, 128, 8, 8), decoder_widths=(8, 8, 8, 8))
    images = torch.randn(2, 3, 70, 90)
    network(3 * images + 1)  # updates the batch norms' statistics
    keys = list(network.eval().state_dict())
    accelerated = accelerate_network(network)
    layer_types = {type(layer) for layer in accelerated.modules()}
    assert WinogradConv2d in layer_types
    assert torch.nn.BatchNorm2d not in layer_types
    assert list(network.state_dict()) == keys
    torch.testing.assert_close(accelerated(images), network(images), atol=1e-4, rtol=0)


def test_accelerated_convnext_has_equal_logits_and_stage_outputs():
    torch.manual_seed(0)
    network = ConvNeXtUNet(in_channels=3, out_channels=2, widths=[8] * 4, depths=[2] * 4, decoder_widths=[8] * 4)
    for name, parameter in network.named_parameters():
        if name.endswith("gamma"):
            torch.nn.init.normal_(parameter)
    images = torch.randn(2, 3, 70, 90)
    network(3 * images + 1)  # updates the batch norms' statistics
    layers = find_encoder_stages(network.eval(), images)
    accelerated = accelerate_network(network)
    assert accelerated is not network
    outputs = [{}, {}]
    for model, output in zip((accelerated, network), outputs, strict=True):
        with hook_layers(model, layers, output.__setitem__):
            output["logits"] = model(images)
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=0)


def test_other_networks_are_unchanged():
    network = torch.nn.Conv2d(128, 128, 3, padding=1)
    assert accelerate_network(network) is network
