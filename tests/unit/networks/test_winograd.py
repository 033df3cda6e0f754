import pytest
import torch
from torch.nn.functional import conv2d

from evseg.networks import ConvNet
from evseg.networks.winograd import TrainableWinogradConv2d


@pytest.mark.parametrize("shape", [(19, 64, 16, 16), (9, 64, 14, 7), (70, 64, 4, 3), (1, 64, 68, 65)])
def test_output_and_gradients_equal_those_of_a_direct_convolution(shape):
    torch.manual_seed(0)
    layer = TrainableWinogradConv2d(64, 5)
    images = torch.randn(shape, requires_grad=True)
    output = layer(images)
    expected = conv2d(images, layer.weight, padding=1)
    assert "Winograd" in output.grad_fn.name()
    gradient = torch.randn_like(expected)
    results = [
        (result, *torch.autograd.grad(result, (images, layer.weight), gradient)) for result in (output, expected)
    ]
    for actual, reference in zip(*results, strict=True):
        torch.testing.assert_close(actual, reference, rtol=0, atol=1e-4 * reference.abs().max().item())


def test_bfloat16_and_evaluation_use_the_direct_convolution():
    layer = TrainableWinogradConv2d(64, 5)
    images = torch.randn(4, 64, 16, 16)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(images).dtype == torch.bfloat16
    assert torch.equal(layer.eval()(images), conv2d(images, layer.weight, padding=1))


def test_classifier_compiles_to_torchscript():
    network = ConvNet(in_channels=1, out_channels=3, widths=[64, 64]).eval()
    images = torch.randn(2, 1, 16, 16)
    torch.testing.assert_close(torch.jit.script(network)(images), network(images))
