"""A user's error is reported in one line that names its cause; a bug keeps its traceback."""

import functools
import json
import shutil
import traceback

import pytest
from helpers import (
    SHORT_RUN_OPTIONS,
    TINY_GENERIC_OPTIONS,
    build_bundle_command,
    get_error_message,
    read_json,
    run_command,
    run_step,
)

from evseg.cli import main
from evseg.handlers import LinearSchedule
from evseg.utils.files import FORMAT_VERSION


def test_all_invalid_options_are_reported_without_traceback(tmp_path):
    options = {"dataset_dir": "missing", "epoch": 3, "overwrite": "perhaps", "seed": "x"}
    process = run_command(build_bundle_command("segmentation", "train", **options), cwd=tmp_path)
    assert process.returncode == 1
    assert "Traceback" not in process.stderr
    assert not list(tmp_path.iterdir())
    lines = [line for line in process.stderr.splitlines() if line.startswith("evseg: ")]
    assert len(lines) == 4
    for name in ("dataset_dir", "epochs", "overwrite", "seed"):
        assert any(name in line for line in lines), name


@pytest.mark.parametrize("bundle", ["glas_segmentation", "segmentation", "classification"])
def test_each_bundle_validates_options_and_dataset_dir(bundle, tmp_path):
    arguments = (bundle, "train", tmp_path, tmp_path / "output")
    message = get_error_message(run_step, *arguments, kl_wieght=1)
    assert "kl_wieght" in message
    assert "kl_weight" in message
    options = {} if bundle == "classification" else SHORT_RUN_OPTIONS
    assert "dataset_dir" in get_error_message(run_step, *arguments, **options)


@pytest.mark.parametrize("bundle", ["glas_segmentation", "segmentation"])
@pytest.mark.parametrize("option", ["plan::scal", "controller::decisons", "inferer::zoms"])
def test_misspelled_nested_option_is_rejected_in_training(option, bundle, grayscale_dataset, gland_dataset, tmp_path):
    dataset_dir = grayscale_dataset if bundle == "segmentation" else gland_dataset
    options = SHORT_RUN_OPTIONS | {option: 1}
    message = get_error_message(run_step, bundle, "train", dataset_dir, tmp_path / "model", **options)
    assert option.split("::")[1] in message
    assert not (tmp_path / "model/history.csv").exists()


def test_misspelled_plan_field_is_rejected_in_inference(grayscale_bundle, grayscale_dataset, tmp_path, capsys):
    arguments = ["predict", str(grayscale_dataset), "-m", str(grayscale_bundle), "-o", str(tmp_path / "maps")]
    assert main([*arguments, "--plan::scal", "0.5"]) == 1
    assert "plan::scal" in capsys.readouterr().err
    assert not (tmp_path / "maps/cases.csv").exists()


def test_internal_type_error_keeps_its_traceback(grayscale_dataset, tmp_path, monkeypatch):
    @functools.wraps(LinearSchedule.__init__)
    def initialize_with_bug(*_, **__):
        raise TypeError("compute_rate() got an unexpected keyword argument 'warmup'")

    monkeypatch.setattr(LinearSchedule, "__init__", initialize_with_bug)
    arguments = ["train", str(grayscale_dataset), "-o", str(tmp_path)]
    for option, value in TINY_GENERIC_OPTIONS.items():
        arguments += [f"--{option}", str(value)]
    with pytest.raises((RuntimeError, TypeError)) as error_info:  # MONAI wraps a constructor's error in a RuntimeError
        main(arguments)
    assert "in initialize_with_bug" in "".join(traceback.format_exception(error_info.value))


def test_option_of_another_step_is_rejected(grayscale_bundle, grayscale_dataset, tmp_path):
    message = get_error_message(run_step, grayscale_bundle, "inference", grayscale_dataset, tmp_path, review_level=0.95)
    assert all(name in message for name in ("review_level", "train", "calibrate"))


def test_untrained_bundle_is_rejected(grayscale_dataset, tmp_path):
    message = get_error_message(run_step, "segmentation", "inference", grayscale_dataset, tmp_path)
    assert "bundles/segmentation" in message


def test_newer_format_version_is_rejected(grayscale_bundle, grayscale_dataset, tmp_path):
    bundle = shutil.copytree(grayscale_bundle, tmp_path / "model")
    metadata_path = bundle / "configs/metadata.json"
    metadata_path.write_text(json.dumps(read_json(metadata_path) | {"evseg_format": FORMAT_VERSION + 1}))
    message = get_error_message(run_step, bundle, "evaluate", grayscale_dataset, tmp_path / "scores")
    assert str(FORMAT_VERSION + 1) in message.replace(str(tmp_path), "")
    assert "upgrade" in message.lower()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "overlay.yaml"),
        ("epochs: [1", "overlay.yaml"),
        ("1: 2", "overlay.yaml"),
        ("epochs: '%missing'", "overlay.yaml"),
        ("epochs: '@missing'", "@missing is not defined"),
        ("epochs: '@epochs'", "refers to itself"),
        ("epochs: $1 +", "not a valid expression"),
        ("network_def:", "network_def is empty"),
    ],
)
def test_malformed_overlay_is_reported_in_one_line(text, cause, grayscale_dataset, tmp_path, capsys):
    overlay = tmp_path / "overlay.yaml"
    overlay.write_text(text)
    assert main(["train", str(grayscale_dataset), "-o", str(tmp_path / "model"), "--overlay", str(overlay)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
