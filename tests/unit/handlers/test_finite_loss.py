import pytest
import torch
from ignite.engine import Events

from evseg.engines import Trainer
from evseg.handlers import FiniteLossHandler
from evseg.utils.errors import UserError

STEPS_PER_EPOCH = 3


@pytest.mark.parametrize("source", ["loss", "buffer"])
def test_non_finite_value_raises_before_its_epoch_completes(source):
    """Neither source affects the gradients, so each check is tested without the other."""
    network = torch.nn.Linear(1, 1)
    network.register_buffer("statistic", torch.zeros(()))
    loss_offset = torch.zeros(())

    def compute_loss(prediction, label):
        is_first_step_of_epoch_2 = trainer.state.iteration == STEPS_PER_EPOCH + 1
        loss_offset.zero_()
        if is_first_step_of_epoch_2:
            (loss_offset if source == "loss" else network.statistic).fill_(torch.inf)
        return (prediction - label).square().mean() + loss_offset

    batches = [{"image": torch.ones(1, 1), "label": torch.ones(1, 1)}] * STEPS_PER_EPOCH
    trainer = Trainer("cpu", 3, batches, network, torch.optim.SGD(network.parameters()), compute_loss)
    completed_epochs = []
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: completed_epochs.append(trainer.state.epoch))
    FiniteLossHandler().attach(trainer)
    with pytest.raises(UserError, match="not finite in epoch 2"):
        trainer.run()
    assert completed_epochs == [1]
