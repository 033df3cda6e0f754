import pytest

from evseg.control import Annealed, Controller, TrainingProgress
from evseg.utils.errors import UserError


def test_annealing_lasts_ten_epochs_or_the_entire_run():
    weights = [Annealed().get_kl_weight(TrainingProgress(step, 10, 50)) for step in (0, 50, 100, 400)]
    assert weights == [0, 0.5, 1, 1]
    assert Annealed(kl_weight=2).get_kl_weight(TrainingProgress(40, 10, 4)) == 2


def test_ramp_is_a_fraction_of_the_run():
    controller = Controller(kl_weight=2, ramp=0.5)
    assert [controller.get_kl_weight(TrainingProgress(step, 10, 10)) for step in (0, 25, 80)] == [0, 1, 2]


def test_negative_kl_weight_is_rejected():
    with pytest.raises(UserError, match="kl_weight must not be negative; got -1"):
        Controller(kl_weight=-1)
