"""``evseg experiment`` with each built-in experiment, at a minimal budget."""

import pytest
import yaml
from helpers import read_csv_rows

from evseg.cli import main
from evseg.utils.resources import OVERLAYS

EXPERIMENT_NAMES = sorted(path.stem for path in (OVERLAYS / "experiments").iterdir() if path.stem != "paper")


@pytest.fixture(scope="module")
def output_dir(tmp_path_factory):
    """Shared, so that the experiments reuse each other's runs."""
    return tmp_path_factory.mktemp("experiments")


def get_modification_times(output_dir):
    return {path: path.stat().st_mtime_ns for path in output_dir.glob("runs/*/**/*.json")}


@pytest.mark.parametrize("name", EXPERIMENT_NAMES)
def test_experiment_runs_once_and_writes_its_table(name, benchmark_root, output_dir):
    experiment = yaml.safe_load((OVERLAYS / f"experiments/{name}.yaml").read_text())
    dataset = "mnist" if "mnist" in experiment["datasets"] else experiment["datasets"][0]
    arguments = ["experiment", str(benchmark_root), name, "-o", str(output_dir), "--budget", "0.01", "--seeds", "1"]
    arguments += ["--datasets", dataset, "--network_def::widths", "[4, 4, 4, 4]", "--epochs", "1"]
    if dataset in ("glas", "kvasir"):
        arguments += ["--pretrained", "", "--steps_per_epoch", "4", "--plan::patch", "[64, 64]"]
    if dataset == "kvasir":  # its stand-in has the GlaS layout
        arguments += ["--masks", "instances", "--split::by_patient", "false"]
    assert main(arguments) == 0
    modification_times = get_modification_times(output_dir)
    assert modification_times
    assert main(arguments) == 0
    assert get_modification_times(output_dir) == modification_times

    rows = read_csv_rows(output_dir / f"{name}.csv")
    assert [row["run"] for row in rows] == list(experiment["rows"])
    for column in experiment["columns"]:
        if not column.endswith("_cv"):  # undefined for a single seed
            assert any(row[column] for row in rows), column
    assert (output_dir / f"{name}.png").exists()
    assert "0.01" in (output_dir / f"{name}.md").read_text()
    assert "is not measured" not in (output_dir / f"{name}.md").read_text()
