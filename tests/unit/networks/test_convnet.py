import torch

from evseg.networks import ConvNet


def test_scripted_network_matches_eager_mode():
    network = ConvNet(in_channels=1, out_channels=5, widths=[4, 8]).eval()
    images = torch.randn(2, 1, 14, 14)
    assert network(images).shape == (2, 5)
    torch.testing.assert_close(torch.jit.script(network)(images), network(images))
