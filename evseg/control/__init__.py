"""Controllers set the loss's KL weight and prior during training."""

from evseg.control.paired import PairedController
from evseg.control.paper import PaperController
from evseg.control.reward import Reward
from evseg.control.schedules import Annealed, Controller, TrainingProgress
from evseg.control.state import FEATURES, LogitSample
from evseg.control.surrogate import SurrogateController

__all__ = [
    "FEATURES",
    "Annealed",
    "Controller",
    "LogitSample",
    "PairedController",
    "PaperController",
    "Reward",
    "SurrogateController",
    "TrainingProgress",
]
