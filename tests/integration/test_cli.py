"""The ``evseg`` command."""

import sys

from helpers import run_command

from evseg.cli import main


def test_help_does_not_import_torch():
    process = run_command([sys.executable, "-X", "importtime", "-m", "evseg", "train", "--help"])
    assert "--method" in process.stdout
    assert "torch" not in process.stderr


def test_unknown_method_error_lists_methods(tmp_path, capsys):
    assert main(["train", str(tmp_path), "--method", "best"]) == 1
    message = capsys.readouterr().err
    assert "best" in message
    assert "edl, fixed, mpc" in message


def test_model_directory_without_configs_is_rejected(tmp_path, capsys):
    assert main(["predict", str(tmp_path), "-m", str(tmp_path / "model"), "-o", str(tmp_path / "maps")]) == 1
    message = capsys.readouterr().err
    assert str(tmp_path / "model") in message
    assert "inference.json" in message
