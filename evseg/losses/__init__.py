"""The evidential loss and its terms."""

from evseg.losses.cores import CoreLoss, add_core_loss
from evseg.losses.evidential import EvidentialLoss
from evseg.losses.outliers import OutlierLoss
from evseg.losses.terms import DigammaFit, FullKL, LogFit, MaskedKL, RedFit, SquaredErrorFit

__all__ = [
    "CoreLoss",
    "DigammaFit",
    "EvidentialLoss",
    "FullKL",
    "LogFit",
    "MaskedKL",
    "OutlierLoss",
    "RedFit",
    "SquaredErrorFit",
    "add_core_loss",
]
