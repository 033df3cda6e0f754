import copy

import pytest
import torch

from evseg.utils import device
from evseg.utils.device import autocast_context, move_to_device, resolve_device, to_channels_last
from evseg.utils.errors import UserError


def mock_gpu_count(monkeypatch, gpu_count):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)


@pytest.mark.parametrize(
    ("gpu_count", "name", "expected"),
    [(0, "auto", "cpu"), (2, "auto", "cuda:1"), (2, "cuda:0", "cuda:0"), (2, "cpu", "cpu")],
)
def test_auto_selects_the_local_ranks_gpu(gpu_count, name, expected, monkeypatch):
    mock_gpu_count(monkeypatch, gpu_count)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert resolve_device(name) == torch.device(expected)


@pytest.mark.parametrize(("gpu_count", "name"), [(0, "cuda"), (2, "cuda:2"), (2, "gpu")])
def test_unavailable_device_is_rejected(gpu_count, name, monkeypatch):
    mock_gpu_count(monkeypatch, gpu_count)
    with pytest.raises(UserError, match=f"device.*'{name}'"):
        resolve_device(name)


@pytest.mark.parametrize(
    ("precision", "is_supported", "expected_dtype"),
    [("auto", True, torch.bfloat16), ("auto", False, torch.float32), ("float32", True, torch.float32)],
)
def test_bfloat16_requires_auto_and_hardware_support(precision, is_supported, expected_dtype, monkeypatch):
    monkeypatch.setattr(device, "supports_bfloat16", lambda _: is_supported)
    with autocast_context(torch.device("cpu"), precision):
        assert (torch.eye(2) @ torch.eye(2)).dtype == expected_dtype


@pytest.mark.parametrize("channel_count", [3, 4, 12])
def test_narrow_strided_convolution_has_correct_gradient(channel_count):
    layer = torch.nn.Conv2d(channel_count, 8, kernel_size=1, stride=2)
    images = torch.randn(8, channel_count, 16, 16)
    (expected,) = torch.autograd.grad(layer(images).square().mean(), layer.weight)
    output = move_to_device(layer, "cpu")(to_channels_last(images))
    output.square().mean().backward()
    torch.testing.assert_close(layer.weight.grad, expected)


@pytest.mark.parametrize("spatial_dims", [2, 3])
def test_channels_last_format_does_not_change_fused_optimizer_steps(spatial_dims):
    torch.manual_seed(0)
    reference = getattr(torch.nn, f"Conv{spatial_dims}d")(2, 4, 3)
    converted = move_to_device(copy.deepcopy(reference), "cpu")
    assert not converted.weight.is_contiguous()
    images = torch.randn(2, 2, *[5] * spatial_dims)
    optimizer_states = []
    for network, fused in ((reference, False), (converted, True)):
        optimizer = torch.optim.AdamW(network.parameters(), fused=fused)
        for _ in range(3):
            optimizer.zero_grad()
            network(images).square().mean().backward()
            optimizer.step()
        optimizer_states.append(optimizer.state_dict()["state"])
    torch.testing.assert_close(converted.weight, reference.weight)
    torch.testing.assert_close(*optimizer_states)
