"""The gradients of each method overlay's loss, as the bundles configure it."""

import pytest
import torch
from monai.bundle import ConfigParser

from evseg.losses import DigammaFit, EvidentialLoss
from evseg.networks import EvidentialHead, SoftmaxHead
from evseg.utils.errors import UserError
from evseg.utils.resources import BUNDLES_DIRECTORY, OVERLAYS

METHODS = sorted(path.stem for path in (OVERLAYS / "methods").iterdir())


def load_loss(method, class_count, bundle="classification", class_counts=None):
    """Return the loss with the initial KL weight and prior of its controller."""
    paths = [BUNDLES_DIRECTORY / bundle / "configs/train.json", OVERLAYS / f"methods/{method}.yaml"]
    config = ConfigParser.load_config_files(paths)
    ids = ("head", "fit", "kl", "loss", "controller", "kl_weight", "seed")
    parser = ConfigParser({key: config[key] for key in ids} | {"num_classes": class_count, "dice_weight": 1.0})
    parser["loss::class_counts"] = class_counts
    loss = parser.get_parsed_content("loss")
    controller = parser.get_parsed_content("controller")
    loss.kl_weight = controller.kl_weight
    loss.prior = controller.prior
    return loss


def compute_gradient(loss, logits, label):
    logits = logits.clone().requires_grad_()
    return torch.autograd.grad(loss(logits, label), logits)[0]


def minimize_loss(compute_loss, parameters, step_count=150):
    optimizer = torch.optim.Adam([parameters.requires_grad_()], 0.1)
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_loss(parameters).backward()
        optimizer.step()
    return parameters.detach()


@pytest.mark.parametrize(("bundle", "spatial_shape"), [("classification", ()), ("segmentation", (2, 2))])
@pytest.mark.parametrize("method", METHODS)
def test_class_with_negative_initial_logits_is_learned(method, bundle, spatial_shape):
    loss = load_loss(method, 3, bundle)
    label = torch.arange(3).reshape(3, 1, *[1] * len(spatial_shape)).expand(3, 1, *spatial_shape)
    logits = torch.full((3, 3, *spatial_shape), 0.1)
    logits[:, 2] = -3
    assert loss.head(minimize_loss(lambda values: loss(values, label), logits, 60)).prediction.equal(label)


def test_evidence_recovery_leaves_the_loss_value_unchanged():
    logits = torch.tensor([[-2.0, 1.0], [3.0, -1.0]])
    label = torch.zeros(2, 1)
    loss = load_loss("edl", 2)
    recovering_value = loss(logits, label)
    loss.recover_evidence = False
    torch.testing.assert_close(recovering_value, loss(logits, label))
    assert compute_gradient(loss, logits, label)[0, 0] == 0


def test_balanced_paper_loss_does_not_favor_the_rarest_class():
    loss = load_loss("mpc_paper", 2, class_counts=[1000, 10])
    logits = minimize_loss(lambda values: loss(values, torch.zeros(1, 1)), torch.ones(1, 2))
    assert logits[0, 1] < 1 < logits[0, 0]


@pytest.mark.parametrize("kl_weight", [0.01, 10.0])
@pytest.mark.parametrize(("bundle", "shape"), [("classification", (16, 100)), ("segmentation", (2, 2, 5, 4))])
def test_default_gradient_differs_from_softmax_only_in_the_mean_logit(bundle, shape, kl_weight):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(shape, generator=generator) - 5
    label = torch.randint(shape[1], logits[:, :1].shape, generator=generator)
    loss = load_loss("mpc", shape[1], bundle)
    loss.kl_weight = kl_weight
    gradient = compute_gradient(loss, logits, label)
    expected = compute_gradient(load_loss("softmax", shape[1], bundle), logits, label)
    torch.testing.assert_close(gradient - gradient.mean(1, keepdim=True), expected)
    assert gradient.sum(1).abs().max() > 1e-4


def test_higher_kl_weight_raises_the_vacuity():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(256, 10, generator=generator)
    label = torch.multinomial(logits.softmax(1), 1, generator=generator)
    loss = load_loss("fixed", 10)
    vacuities = []
    for loss.kl_weight in (0.1, 3.0):
        level = minimize_loss(lambda shift: loss(logits + shift, label), torch.zeros(()), 60)
        vacuities.append(loss.head(logits + level).vacuity.mean())
    assert vacuities[1] > 2 * vacuities[0]


def test_noise_rate_recovers_the_clean_probabilities():
    """The clean probability is 0.9. With 25% of the labels redrawn, 80% agree with their group."""
    group_index = torch.arange(20) // 10
    label = torch.where(torch.arange(20) % 10 < 8, group_index, 1 - group_index)[:, None]
    loss = EvidentialLoss(head=SoftmaxHead(), noise_rate=0.25)
    logits = minimize_loss(lambda values: loss(values[group_index], label), torch.zeros(2, 2))
    assert logits.softmax(1).diag().tolist() == pytest.approx([0.9, 0.9], abs=0.005)


def test_noise_rate_keeps_the_gradient_of_a_rare_class():
    label = (torch.arange(1000) == 0).long()[:, None]
    logits = torch.tensor([0.999, 0.001]).log().expand(1000, 2)
    gradients = [
        compute_gradient(EvidentialLoss(head=SoftmaxHead(), noise_rate=noise_rate), logits, label)[0, 1]
        for noise_rate in (0.0, 0.2)
    ]
    assert gradients[1] / gradients[0] == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("options", [{"noise_rate": 1.0}, {"noise_rate": 0.1, "fit": DigammaFit()}])
def test_invalid_noise_rate_is_rejected(options):
    with pytest.raises(UserError, match="noise_rate must be"):
        EvidentialLoss(head=EvidentialHead(), **options)
