import math

import pytest
import torch
from torch.distributions import Dirichlet as TorchDirichlet
from torch.distributions import kl_divergence
from torch.nn.functional import softplus

from evseg.dirichlet import (
    LOG_ALPHA_MAX,
    Dirichlet,
    MarginDirichlet,
    Opinion,
    compute_clamped_alpha,
    compute_kl_divergence,
)

EVIDENCE_FUNCTIONS = {"relu": torch.relu, "softplus": softplus, "exp": torch.exp}


@pytest.mark.parametrize("activation", EVIDENCE_FUNCTIONS)
@pytest.mark.parametrize("spatial_shape", [(), (5, 4), (3, 4, 2)])
def test_dirichlet_attributes_match_their_definitions(activation, spatial_shape):
    torch.manual_seed(0)
    logits = 2 * torch.randn(4, 3, *spatial_shape)
    evidence = EVIDENCE_FUNCTIONS[activation](logits.double())
    strength = (evidence + 1).sum(1, keepdim=True)
    probability = (evidence + 1) / strength
    expected = {
        "alpha": evidence + 1,
        "probability": probability,
        "belief": evidence / strength,
        "vacuity": 3 / strength,
        "uncertainty": 3 / strength,
        "error_probability": 1 - probability.amax(1, keepdim=True),
    }
    opinion = Dirichlet(logits, activation)
    for name, value in expected.items():
        torch.testing.assert_close(getattr(opinion, name), value.float())


def test_error_probability_is_accurate_when_confidence_rounds_to_one():
    opinion = Opinion(torch.tensor([[30.0, 0.0]]))
    assert opinion.confidence.item() == 1
    assert opinion.error_probability.item() / math.exp(-30) == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize(("activation", "logit"), [("relu", 20.0), ("exp", math.log(20))])
def test_reweighting_and_discounting_are_independent_of_the_activation(activation, logit):
    opinion = Dirichlet(torch.full((1, 2), logit), activation)
    weights = torch.tensor([100.0, 1.0])
    reweighted = opinion.reweight_classes(weights.log())
    assert reweighted.vacuity.item() == pytest.approx(2 / 42)
    assert reweighted.confidence.item() == pytest.approx(100 / 101)
    assert opinion.discount_evidence((weights / 100).log()).alpha[0].tolist() == pytest.approx([21, 1.2])


def test_clamped_alpha_has_a_gradient_above_its_bound():
    log_alpha = torch.tensor(100.0, requires_grad=True)
    alpha = compute_clamped_alpha(log_alpha)
    alpha.backward()
    assert alpha.item() == pytest.approx(math.exp(LOG_ALPHA_MAX))
    assert log_alpha.grad > 0


@pytest.mark.parametrize("class_count", [2, 10, 100])
def test_kl_divergence_matches_torch_distributions(class_count):
    torch.manual_seed(0)
    alpha, prior = 1 + 3 * torch.rand(2, 4, class_count, dtype=torch.float64)
    expected = kl_divergence(TorchDirichlet(alpha), TorchDirichlet(prior))
    torch.testing.assert_close(compute_kl_divergence(alpha, prior), expected)
    assert compute_kl_divergence(prior, prior).abs().max() < 1e-6


@pytest.mark.parametrize("class_count", [2, 10, 100])
def test_margin_dirichlet_has_the_softmax_as_its_mode(class_count):
    logits = 2 * torch.randn(8, class_count, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    opinion = MarginDirichlet(logits)
    distribution = torch.distributions.Dirichlet(opinion.alpha)
    strength = opinion.alpha.sum(1, keepdim=True)
    torch.testing.assert_close(opinion.probability, logits.softmax(1))
    torch.testing.assert_close(opinion.probability, distribution.mode)
    torch.testing.assert_close(opinion.detach_mode().probability, distribution.mean)
    torch.testing.assert_close(opinion.vacuity, class_count / strength)
    torch.testing.assert_close(opinion.belief, (opinion.alpha - 1) / strength)


def test_margin_vacuity_falls_with_the_margin_and_with_the_level():
    logits = torch.tensor([[0.0, 0.0], [1.0, -1.0], [2.0, 0.0], [1e4, -1e4]])
    vacuity = MarginDirichlet(logits).vacuity.flatten()
    assert vacuity[0] == pytest.approx(0.5)
    assert (vacuity.diff() < 0).all()
    assert vacuity[-1] >= 0


def test_binary_shortcut_equals_the_reductions():
    logits = torch.tensor([[0.0, 0.0], [-3.0, 2.0], [40.0, -1.0], [1e4, 1e4], [-1e4, 0.3]])
    shortcut, reference = Dirichlet(logits, "exp"), Dirichlet(logits.clone().requires_grad_(), "exp")
    for name in ("prediction", "confidence", "error_probability"):
        torch.testing.assert_close(getattr(shortcut, name), getattr(reference, name).detach(), rtol=1e-7, atol=0)
