"""The order of the train handlers affects neither the weights nor the history, with or without an interruption."""

from itertools import permutations

import pytest
import torch
from helpers import read_csv_rows
from ignite.engine import Events

from evseg.control import SurrogateController
from evseg.engines import Evaluator, Trainer
from evseg.handlers import ControllerHandler, History, LinearSchedule, MetricsHandler, Resume
from evseg.losses import EvidentialLoss, MaskedKL
from evseg.metrics import CalibrationError
from evseg.networks import EvidentialHead

HANDLER_NAMES = ("schedule", "controller", "history", "resume")
EPOCH_COUNT = 2
STEPS_PER_EPOCH = 4


def create_trainer(output_directory, handler_names):
    torch.manual_seed(0)
    images = torch.randn(STEPS_PER_EPOCH, 2, 1, 8, 8)
    batches = [{"image": image, "label": (image + torch.randn_like(image) > 0).long()} for image in images]
    network = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Conv2d(1, 2, 1))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    head = EvidentialHead()
    loss = EvidentialLoss(head=head, kl=MaskedKL())
    controller = SurrogateController(classes=2, decisions=2, actions=2)
    metrics_handler = MetricsHandler(head=head, metrics=[CalibrationError()])
    validator = Evaluator("cpu", batches[:1], network, val_handlers=[metrics_handler])
    history = History(output_dir=output_directory, loss=loss, controller=controller, classes=2, validator=validator)
    parts = {"network": network, "optimizer": optimizer, "controller": controller, "history": history}
    handlers = {
        "schedule": LinearSchedule(optimizer=optimizer),
        "controller": ControllerHandler(controller=controller, loss=loss, network=network, validation=batches[:1]),
        "history": history,
        "resume": Resume(output_dir=output_directory, parts=parts),
    }
    train_handlers = [handlers[name] for name in handler_names]
    return Trainer("cpu", EPOCH_COUNT, batches, network, optimizer, loss, train_handlers=train_handlers)


def run_training(output_directory, handler_names):
    """Return the final weights, and the history without its durations."""
    trainer = create_trainer(output_directory, handler_names)
    trainer.run()
    weights = [parameter.tolist() for parameter in trainer.network.parameters()]
    return weights, [row | {"seconds": None} for row in read_csv_rows(output_directory / "history.csv")]


@pytest.fixture(scope="module")
def expected_result(tmp_path_factory):
    weights, rows = run_training(tmp_path_factory.mktemp("reference"), HANDLER_NAMES)
    assert len(rows) == EPOCH_COUNT
    assert rows[-1]["reward"] and rows[-1]["val_ece"]
    assert rows[0]["kl_weight"] != rows[-1]["kl_weight"]
    return weights, rows


@pytest.mark.parametrize("handler_names", list(permutations(HANDLER_NAMES)), ids="-".join)
def test_interrupted_run_has_the_same_result_in_any_order(handler_names, expected_result, tmp_path):
    def interrupt_training():
        raise InterruptedError

    trainer = create_trainer(tmp_path, handler_names)
    trainer.add_event_handler(Events.ITERATION_STARTED(once=STEPS_PER_EPOCH + 2), interrupt_training)
    with pytest.raises(InterruptedError):
        trainer.run()
    assert torch.load(tmp_path / "resume/state.pt", weights_only=True)["epoch"] == 1
    assert run_training(tmp_path, handler_names) == expected_result
