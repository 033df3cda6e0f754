"""Ignite handlers and metrics. They attach to MONAI's stock engines as well as to evseg's."""

from evseg.handlers.controller import ControllerHandler
from evseg.handlers.export import ClassificationExportHandler, ExportHandler
from evseg.handlers.finite_loss import FiniteLossHandler
from evseg.handlers.history import History
from evseg.handlers.ignite_metrics import Accuracy, ExpectedCalibrationError, MeanIoU, MisclassificationUncertaintyError
from evseg.handlers.lr_schedule import LinearSchedule
from evseg.handlers.metrics import MetricsHandler
from evseg.handlers.ood import OodHandler
from evseg.handlers.progress import ProgressBar
from evseg.handlers.resume import Resume
from evseg.handlers.scores import ScoreWriter
from evseg.handlers.tensorboard import create_tensorboard_handler

__all__ = [
    "Accuracy",
    "ClassificationExportHandler",
    "ControllerHandler",
    "ExpectedCalibrationError",
    "ExportHandler",
    "FiniteLossHandler",
    "History",
    "LinearSchedule",
    "MeanIoU",
    "MetricsHandler",
    "MisclassificationUncertaintyError",
    "OodHandler",
    "ProgressBar",
    "Resume",
    "ScoreWriter",
    "create_tensorboard_handler",
]
