"""evseg's components in a config that otherwise uses only MONAI's loaders, engines and handlers."""

import pytest
import torch
from helpers import TESTS_DIRECTORY
from ignite.engine import Events
from monai.bundle import ConfigParser
from monai.utils import set_determinism

from evseg.control import Controller, PairedController, PaperController, SurrogateController
from evseg.handlers import ControllerHandler
from evseg.losses import EvidentialLoss, MaskedKL
from evseg.networks import EvidentialHead
from evseg.utils.errors import UserError


@pytest.fixture
def determinism():
    set_determinism(0)
    yield
    set_determinism(None)


def create_controller_handler(controller):
    loss = EvidentialLoss(head=EvidentialHead(), kl=MaskedKL())
    return ControllerHandler(controller=controller, loss=loss, network=torch.nn.Linear(2, 2))


@pytest.mark.usefixtures("determinism")
def test_model_zoo_config_saves_best_checkpoint(gland_dataset, tmp_path):
    parser = ConfigParser()
    parser.read_config(TESTS_DIRECTORY / "data/model_zoo_train.yaml")
    parser["dataset_dir"] = str(gland_dataset)
    parser["output_dir"] = str(tmp_path)
    trainer = parser.get_parsed_content("train::trainer")
    evaluator = parser.get_parsed_content("validate::evaluator")
    network = parser.get_parsed_content("network")
    history = []

    @evaluator.on(Events.COMPLETED)
    def record_metrics():
        history.append(dict(evaluator.state.metrics))

    @trainer.on(Events.ITERATION_COMPLETED)
    def corrupt_final_weights():
        """Make the last epoch the worst, so that the best checkpoint differs from the last."""
        if trainer.state.iteration == trainer.state.max_epochs * trainer.state.epoch_length:
            for parameter in network.parameters():
                parameter.data.zero_()

    trainer.run()
    best_metrics = max(history, key=lambda metrics: metrics["val_iou"])
    assert best_metrics["val_iou"] > 0.55
    assert history[-1]["val_iou"] < best_metrics["val_iou"]
    assert 0 < best_metrics["val_ece"] < 0.3
    assert 0 < best_metrics["val_mue"] < 0.5

    network.load_state_dict(torch.load(tmp_path / "best.pt", weights_only=True))
    evaluator.run()
    assert history[-1] == pytest.approx(best_metrics)


@pytest.mark.parametrize("controller_class", [SurrogateController, PaperController])
def test_learning_controller_without_validation_is_rejected_at_construction(controller_class):
    with pytest.raises(ValueError, match="validation"):
        create_controller_handler(controller_class(classes=2))


def test_constant_controller_does_not_require_validation():
    controller = Controller(kl_weight=0.1)
    assert create_controller_handler(controller).controller is controller


def test_noise_rate_that_the_controller_would_replace_is_refused():
    loss = EvidentialLoss(head=EvidentialHead(), noise_rate=0.2)
    with pytest.raises(UserError, match="--method fixed"):
        ControllerHandler(
            controller=PairedController(classes=2), loss=loss, network=torch.nn.Linear(2, 2), validation=[]
        )
