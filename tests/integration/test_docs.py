"""The code, commands and links in the documentation."""

import re
import shlex

import pytest
from helpers import FORMAT1_DIRECTORY, read_csv_rows, write_image
from monai.bundle import run
from monai.utils import set_determinism

from evseg.cli import main
from evseg.utils.resources import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *ROOT.glob("bundles/*/docs/README.md")]


def find_code_blocks(language, pages=PAGES):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [block for page in pages for block in pattern.findall(page.read_text(encoding="utf-8"))]


def find_shell_lines():
    return [line for block in find_code_blocks("bash") for line in block.replace("\\\n", " ").splitlines()]


@pytest.mark.parametrize("version", ["current", "format1"])
def test_components_example_trains_with_monai_trainer(version, tmp_path):
    if version == "current":
        config = find_code_blocks("yaml", [ROOT / "docs/components.md"])[0]
    else:
        config = (FORMAT1_DIRECTORY / "components.yaml").read_text()
    (tmp_path / "train.yaml").write_text(config)
    set_determinism(0)
    try:
        run(config_file=str(tmp_path / "train.yaml"), logging_file=False, output_dir=str(tmp_path))
    finally:
        set_determinism(None)
    first_epoch, *_, last_epoch = read_csv_rows(tmp_path / "history.csv")
    assert float(last_epoch["loss"]) < float(first_epoch["loss"])
    assert float(last_epoch["val_dice"]) > 0.8
    assert last_epoch["reward"]
    assert float(last_epoch["kl_weight"]) != 1.0


def test_python_examples_run(gland_image, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image(tmp_path / "tissue.png", gland_image)
    for block in find_code_blocks("python"):
        exec(block, {})
    assert (tmp_path / "glands.onnx").stat().st_size > 10**7


def test_documented_commands_are_parsed(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("evseg.bundle.runner.run_step", lambda *arguments, **_: calls.append(arguments))
    monkeypatch.setattr("evseg.bundle.comparison.compare_models", lambda *arguments: calls.append(arguments))
    monkeypatch.setattr("evseg.experiments.run_experiment", lambda *arguments, **_: calls.append(arguments))
    monkeypatch.chdir(tmp_path)
    commands = [shlex.split(line, comments=True)[1:] for line in find_shell_lines() if line.startswith("evseg ")]
    assert len(commands) > 5
    for arguments in commands:
        for argument in arguments:
            if re.fullmatch(r"\w+\.yaml", argument):  # a user's overlay
                (tmp_path / argument).touch()
        assert main(arguments) == 0, arguments
    assert len(calls) == len(commands)


def test_paths_in_documented_commands_exist():
    paths = re.findall(r"(?<![\w/])(?:bundles|configs|scripts)/[\w/]+\.\w+", "\n".join(find_shell_lines()))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_relative_links_exist():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / link).exists(), f"{page}: {link}"
