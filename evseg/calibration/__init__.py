"""Fitted after training: logit scaling, the review threshold, size intervals and out-of-distribution detection."""

from evseg.calibration.calibrator import Calibrator
from evseg.calibration.conformal import ReviewThreshold
from evseg.calibration.density_cases import DensityFitter
from evseg.calibration.ood import OODDetector
from evseg.calibration.scaling import LogitScaling
from evseg.calibration.sizes import SizeCalibration
from evseg.calibration.stored import Calibration

__all__ = [
    "Calibration",
    "Calibrator",
    "DensityFitter",
    "LogitScaling",
    "OODDetector",
    "ReviewThreshold",
    "SizeCalibration",
]
