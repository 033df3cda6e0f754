import math

import pytest
import torch

from evseg.control import Reward
from evseg.networks import SoftmaxHead


def test_reward_excludes_a_term_that_is_undefined_in_a_compared_sample():
    terms = {"accuracy": 0.9, "ece": 0.1, "mue": 0.2, "nll": 0.3}
    assert Reward()(terms) == pytest.approx(0.6)
    assert Reward(ece=2.0, nll=1.0)(terms, terms | {"mue": None}) == pytest.approx(0.4)


def test_mue_term_does_not_separate_equal_uncertainties():
    opinion = SoftmaxHead()(torch.tensor([[0.75, 0.25]] * 2).log())
    expected = {"accuracy": 0.5, "ece": 0.25, "mue": 0.5, "nll": -math.log(0.75 * 0.25) / 2}
    assert Reward().compute_terms(opinion, torch.tensor([[0], [1]])) == pytest.approx(expected)
