"""What a bundle's configs need besides the model's components: validation, migration, loading and saving."""

from evseg.bundle.backends import select_backend
from evseg.bundle.comparison import run_comparison
from evseg.bundle.cross_validation import CrossValidation
from evseg.bundle.external import (
    ExternalPostprocessd,
    ExternalPreprocessd,
    get_external_component,
    load_external_bundle,
)
from evseg.bundle.external_import import calibrate_external_bundle
from evseg.bundle.initialize import initialize
from evseg.bundle.load import add_novelty_output, get_model_name, load_calibration, load_network
from evseg.bundle.members import load_members
from evseg.bundle.outputs import compute_run_identity
from evseg.bundle.planning_inputs import (
    allows_convnext_encoder,
    allows_pretrained_encoder,
    load_inherited_plan,
    resolve_preset,
)
from evseg.bundle.pretrained import group_parameters, initialize_network
from evseg.bundle.workflows import CalibrationWorkflow, TrainingWorkflow
from evseg.utils.device import resolve_device

__all__ = [
    "CalibrationWorkflow",
    "CrossValidation",
    "ExternalPostprocessd",
    "ExternalPreprocessd",
    "TrainingWorkflow",
    "add_novelty_output",
    "allows_convnext_encoder",
    "allows_pretrained_encoder",
    "calibrate_external_bundle",
    "compute_run_identity",
    "get_external_component",
    "get_model_name",
    "group_parameters",
    "initialize",
    "initialize_network",
    "load_calibration",
    "load_external_bundle",
    "load_inherited_plan",
    "load_members",
    "load_network",
    "resolve_device",
    "resolve_preset",
    "run_comparison",
    "select_backend",
]
