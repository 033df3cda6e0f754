from types import SimpleNamespace

import pytest
import torch

from evseg.handlers import LinearSchedule


def test_rate_rises_to_its_peak_and_decays_to_the_final_fraction():
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=2.0)
    schedule = LinearSchedule(optimizer=optimizer, warmup=0.25, final=0.25)
    rates = []
    for iteration in (1, 2, 3, 8):
        schedule(SimpleNamespace(state=SimpleNamespace(iteration=iteration, epoch_length=4, max_epochs=2)))
        rates.append(optimizer.param_groups[0]["lr"])
    assert rates == pytest.approx([0.5, 1.5, 1.875, 0.625])
