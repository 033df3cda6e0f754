"""One trainer and one evaluator, derived from MONAI's, for 2D, 3D and classification, and an optimizer."""

from evseg.engines.evaluator import Evaluator
from evseg.engines.muon import Muon
from evseg.engines.trainer import Trainer

__all__ = ["Evaluator", "Muon", "Trainer"]
