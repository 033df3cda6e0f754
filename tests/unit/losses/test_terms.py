import pytest
import torch
from torch.distributions import Dirichlet, kl_divergence
from torch.nn.functional import one_hot

from evseg.losses import DigammaFit, FullKL, LogFit, MaskedKL, RedFit, SquaredErrorFit
from evseg.networks import EvidentialHead


def generate_batch(seed, class_count=3):
    torch.manual_seed(seed)
    return 2 * torch.randn(4, class_count), one_hot(torch.randint(class_count, (4,)), class_count).float()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("class_count", [2, 10, 100])
def test_kl_terms_match_torch_distributions(seed, class_count):
    logits, target = generate_batch(seed, class_count)
    opinion = EvidentialHead()(3 * logits.clamp(-5, 5))
    prior = 1 + 3 * torch.rand(1, class_count)
    alpha = opinion.logits.double().exp() + 1
    for term, posterior in ((FullKL(), alpha), (MaskedKL(), torch.where(target == 1, prior, alpha))):
        expected = kl_divergence(Dirichlet(posterior), Dirichlet(prior.double())).float()
        torch.testing.assert_close(term(opinion, target, prior), expected, rtol=1e-5, atol=1e-5)


def test_data_terms_match_monte_carlo_estimates():
    logits, target = generate_batch(0)
    opinion = EvidentialHead(activation="softplus")(logits)
    samples = Dirichlet(opinion.alpha).sample((100_000,))
    estimates = {
        DigammaFit(): -(target * samples.log()).sum(2).mean(0),
        SquaredErrorFit(): (target - samples).square().sum(2).mean(0),
        LogFit(): -(target * samples.mean(0)).sum(1).log(),
    }
    for term, expected in estimates.items():
        torch.testing.assert_close(term(opinion, target), expected, atol=0.015, rtol=0)


def test_red_regularizer_gradient_is_the_negative_vacuity_at_the_true_class():
    logits, target = generate_batch(1)
    opinion = EvidentialHead()(logits.requires_grad_())
    regularizer = RedFit()(opinion, target) - LogFit()(opinion, target)
    (gradient,) = torch.autograd.grad(regularizer.sum(), logits)
    torch.testing.assert_close(gradient, -opinion.vacuity * target)
