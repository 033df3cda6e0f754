from copy import deepcopy

import pytest
import torch

from evseg.bundle import group_parameters
from evseg.engines import Muon
from evseg.engines.muon import orthogonalize_matrix
from evseg.networks import ConvNet, ConvNeXtUNet
from evseg.utils.device import move_to_device


def create_network():
    torch.manual_seed(0)
    return ConvNet(in_channels=3, out_channels=4, widths=[8, 16])


def run_step(network, optimizer):
    images = torch.randn(16, 3, 8, 8, generator=torch.Generator().manual_seed(0))

    def compute_loss():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(network(images), torch.arange(16) % 4)
        loss.backward()
        return loss

    return optimizer.step(compute_loss).item()


@pytest.mark.parametrize("shape", [(4, 20), (20, 4)])
@pytest.mark.parametrize("scale", [1e-6, 1e3])
def test_orthogonalization_keeps_singular_vectors_and_equalizes_singular_values(shape, scale):
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=torch.Generator().manual_seed(0)), False)
    matrix = scale * left @ torch.diag(torch.tensor([1.0, 0.5, 0.1, 0.05])) @ right
    projection = left.T @ orthogonalize_matrix(matrix) @ right.T
    torch.testing.assert_close(projection, torch.eye(4), atol=0.35, rtol=0)
    torch.testing.assert_close(projection, projection.diag().diag(), atol=1e-4, rtol=0)


def test_zero_gradient_gives_zero_update():
    assert not orthogonalize_matrix(torch.zeros(3, 5)).any()


def test_only_kernels_differ_from_adamw():
    muon_network, adamw_network = create_network(), create_network()
    run_step(muon_network, Muon(muon_network.parameters(), lr=0.01))
    run_step(adamw_network, torch.optim.AdamW(adamw_network.parameters(), lr=0.01))
    for actual, reference in zip(muon_network.parameters(), adamw_network.parameters(), strict=True):
        assert torch.equal(actual, reference) == (actual.ndim <= 2)
        assert torch.equal(actual.grad, reference.grad)


@pytest.mark.parametrize(
    ("pretrained", "expected_prefixes"), [("auto", {"reduce", "skip", "blend", "detail"}), ("", set())]
)
def test_only_the_decoder_of_a_pretrained_convnext_is_orthogonalized(pretrained, expected_prefixes):
    network = ConvNeXtUNet(in_channels=3, out_channels=3, widths=[8] * 4, depths=[1] * 4, decoder_widths=[8] * 4)
    optimizer = Muon(group_parameters(network, learning_rate=0.01, pretrained=pretrained))
    network(torch.randn(2, 3, 32, 32)).square().mean().backward()
    optimizer.step()
    names = [name for name, parameter in network.named_parameters() if "exp_avg_sq" not in optimizer.state[parameter]]
    assert {name.split(".")[0] for name in names} == expected_prefixes


def test_loss_decreases_equally_in_both_memory_formats():
    losses = []
    for network in (create_network(), move_to_device(create_network(), "cpu")):
        optimizer = Muon(network.parameters(), lr=0.006, fused=True)
        losses.append([run_step(network, optimizer) for _ in range(10)])
    assert losses[0] == pytest.approx(losses[1], abs=0.01)
    assert losses[0][-1] < 0.7 * losses[0][0]


def test_restored_state_continues_exactly():
    network = create_network()
    optimizer = Muon(network.parameters(), fused=True)
    run_step(network, optimizer)
    restored_network = deepcopy(network)
    restored_optimizer = Muon(restored_network.parameters(), fused=True)
    restored_optimizer.load_state_dict(deepcopy(optimizer.state_dict()))
    run_step(network, optimizer)
    run_step(restored_network, restored_optimizer)
    torch.testing.assert_close(restored_network.state_dict(), network.state_dict(), atol=0, rtol=0)
