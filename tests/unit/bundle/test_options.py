from copy import deepcopy

import pytest

from evseg.bundle.config_tree import get_value, parse_id, set_value
from evseg.bundle.options import validate_options
from evseg.bundle.templates import STEPS, read_template


def validate_overrides(overrides, bundle="glas_segmentation", step="train"):
    step_configs = {name: read_template(bundle, name) for name in STEPS}
    config = deepcopy(step_configs[step])
    for config_id, value in overrides.items():
        set_value(config, parse_id(config_id), value)
    return validate_options(config, step_configs[step], step_configs)


@pytest.mark.parametrize(
    ("config_id", "text", "expected"),
    [
        ("flips", "false", False),
        ("learning_rate", "1e-4", 1e-4),
        ("pixel_size", "null", None),
        ("split::by_patient", "False", False),
        ("epochs", "$2 * 3", "$2 * 3"),
        ("output_dir", "1e3", "1e3"),
        ("plan::class_names", ["null", "true"], ["null", "true"]),
    ],
)
def test_text_is_converted_to_the_options_type(config_id, text, expected):
    config, problems = validate_overrides({config_id: text})
    assert problems == []
    assert get_value(config, parse_id(config_id)) == expected


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        ({"kl_wieght": 1}, "Did you mean kl_weight?"),
        ({"batch_size": 4}, "Did you mean plan::batch_size?"),
        ({"epochs": 0}, "epochs"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"review_level": 1}, "review_level"),
        ({"plan::scal": 1}, "plan::scal"),
        ({"controller::decision": 1}, "controller::decision"),
        ({"train::trainer::am": True}, "train::trainer::am"),
        ({"head::_target_": "evseg.networks.Absent"}, "is not an evseg component"),
    ],
)
def test_invalid_option_is_named(overrides, expected_text):
    _, (problem,) = validate_overrides(overrides)
    assert expected_text in problem


def test_all_invalid_options_are_reported_together():
    _, problems = validate_overrides({"epoch": 3, "overwrite": "perhaps", "seed": "x"})
    assert len(problems) == 3


def test_planner_accepts_only_plan_fields():
    _, (problem,) = validate_overrides({"plan::scale": 0.5, "plan::pach": [8, 8]}, "segmentation")
    assert "plan::pach" in problem


def test_option_of_another_step_names_its_steps():
    _, (problem,) = validate_overrides({"review_level": 0.9}, step="inference")
    assert "Only train and calibrate" in problem


def test_int8_refuses_the_float_network():
    _, (problem,) = validate_overrides({"precision": "int8", "novelty_network": "@network"}, step="inference")
    assert "Use @backend" in problem


def test_referenced_id_and_inherited_keyword_are_accepted():
    _, problems = validate_overrides({"half_epochs": 2, "epochs": "$2 * @half_epochs", "train::trainer::amp": False})
    assert problems == []
