import numpy as np
import pytest
import torch

from evseg.networks import ConvNeXtUNet, ResNetUNet, SliceResNetUNet
from evseg.networks.encoder_unet import pad_reflect_to_multiple
from evseg.networks.features import find_encoder_stages
from evseg.utils.errors import UserError


@pytest.mark.parametrize("shape", [(3, 14), (8, 16), (1, 5, 9)])
def test_padding_matches_numpy_symmetric_mode(shape):
    image = torch.rand(1, 2, *shape)
    padding = [(0, 0), (0, 0), *((0, -size % 8) for size in shape)]
    np.testing.assert_array_equal(pad_reflect_to_multiple(image, 8), np.pad(image, padding, "symmetric"))


@pytest.mark.parametrize("network_class", [ResNetUNet, ConvNeXtUNet])
def test_scripted_network_matches_eager_mode_at_any_size(network_class):
    network = network_class(in_channels=3, out_channels=2, widths=[4] * 4, decoder_widths=[4] * 4).eval()
    scripted = torch.jit.script(network)
    assert scripted.accepts_any_size
    for shape in ((17, 19), (64, 40)):
        image = torch.randn(1, 3, *shape)
        assert network(image).shape == (1, 2, *shape)
        torch.testing.assert_close(scripted(image), network(image))


def test_wrong_stage_count_is_rejected():
    with pytest.raises(UserError, match=r"got widths=\[4, 4\]"):
        ResNetUNet(in_channels=3, out_channels=2, widths=[4, 4])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_slice_network_matches_2d_network_on_each_slice(axis):
    arguments = {"in_channels": 1, "out_channels": 4, "widths": [4] * 4, "decoder_widths": [4] * 4}
    network = SliceResNetUNet(slice_axis=axis, **arguments).eval()
    reference = ResNetUNet(**arguments).eval()
    reference.load_state_dict(network.state_dict())
    volumes = torch.randn(2, 1, 3, 64, 60).movedim(2, 2 + axis)
    expected = torch.stack([reference(images) for images in volumes.unbind(2 + axis)], 2 + axis)
    torch.testing.assert_close(network(volumes), expected)
    torch.testing.assert_close(torch.jit.script(network)(volumes), expected)
    strides = [np.insert([2**level] * 2, axis, 1).tolist() for level in range(1, 6)]
    assert list(map(list, find_encoder_stages(network, volumes).values())) == strides
