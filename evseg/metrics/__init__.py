"""Streaming metrics over every pixel or sample."""

from evseg.metrics.base import CaseMetric, Foreground, Metric, MetricInput, MetricValues
from evseg.metrics.calibration_error import CalibrationError
from evseg.metrics.failure import FailureRanking
from evseg.metrics.objects import ObjectScores
from evseg.metrics.ood import compute_ood_metrics
from evseg.metrics.overlap import Overlap
from evseg.metrics.ranking import ErrorRanking, compute_uncertainty_error_curve
from evseg.metrics.regions import RegionScores
from evseg.metrics.review import ReviewScores
from evseg.metrics.scores import ClassAccuracy, Predictions, ProperScores
from evseg.metrics.sizes import SizeScores
from evseg.metrics.surface import SurfaceScores

__all__ = [
    "CalibrationError",
    "CaseMetric",
    "ClassAccuracy",
    "ErrorRanking",
    "FailureRanking",
    "Foreground",
    "Metric",
    "MetricInput",
    "MetricValues",
    "ObjectScores",
    "Overlap",
    "Predictions",
    "ProperScores",
    "RegionScores",
    "ReviewScores",
    "SizeScores",
    "SurfaceScores",
    "compute_ood_metrics",
    "compute_uncertainty_error_curve",
]
