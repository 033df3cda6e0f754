import csv
import re
from pathlib import Path

import pytest
import yaml

from evseg.bundle.load import WEIGHTS_PATH
from evseg.control import PaperController
from evseg.experiments import run_experiment, runner, tables
from evseg.utils.errors import UserError
from evseg.utils.files import write_bytes, write_csv, write_json
from evseg.utils.resources import OVERLAYS

EXPERIMENT = {
    "title": "Title",
    "datasets": ["mnist"],
    "columns": ["accuracy", "score", "kl_weight_cv", "undefined"],
    "rows": {"EDL": {"method": "edl", "options": {"epochs": 10}, "paper": {"mnist": [0.99]}}},
}


@pytest.fixture
def steps(monkeypatch):
    """Replace the bundle steps with a fake whose accuracy depends on the seed, and record their calls."""
    calls = []

    def run_step(bundle_root, step, overlays, options):
        calls.append((step, options))
        output_directory = options["output_dir"]
        if step == "train":
            row = {"prior_0": 1.0, "val_accuracy": 0.9, "val_ece": 0.1, "val_mue": None, "seconds": 2.0}
            write_csv(output_directory / "history.csv", [{"epoch": i, "kl_weight": 2.0 * i - 1, **row} for i in (1, 2)])
            write_bytes(output_directory / WEIGHTS_PATH, b"")
            write_json(output_directory / "configs/train.json", {"steps_per_epoch": options.get("steps_per_epoch")})
        else:
            seed = int(Path(bundle_root).name.split("-")[2])
            uncalibrated = {"accuracy": 0.8, "ece": 0.1, "mue": None}
            metrics = uncalibrated | {"accuracy": 0.7 + 0.2 * seed, "uncalibrated": uncalibrated}
            write_json(output_directory / "metrics.json", metrics)

    monkeypatch.setattr(runner, "run_step", run_step)
    return calls


@pytest.fixture
def experiment_path(tmp_path):
    path = tmp_path / "sweep.yaml"
    path.write_text(yaml.safe_dump(EXPERIMENT))
    return path


def test_table_summarizes_the_seeds(steps, experiment_path, tmp_path):
    run_experiment(experiment_path, dataset_dir=tmp_path, output_dir=tmp_path, budget=0.2, seeds=2)
    assert [(options["seed"], options["epochs"]) for step, options in steps if step == "train"] == [(0, 2), (1, 2)]
    markdown = (tmp_path / "sweep.md").read_text(encoding="utf-8")
    assert "Budget 0.2, 2 seeds." in markdown
    assert "| mnist | EDL | 2 | 0.800 ± 0.141 (0.99) | 0.700 ± 0.000 | 0.500 ± 0.000 | none |" in markdown
    (row,) = csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines())
    assert (row["accuracy"], row["accuracy_spread"], row["accuracy_paper"]) == ("0.8", "0.141421", "0.99")
    assert (tmp_path / "sweep.png").exists()


def test_run_is_repeated_only_if_its_config_changes(steps, experiment_path, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_plot_curves", lambda *_: None)
    step_counts = []
    for options in ({}, {"device": "cpu"}, {"budget": 0.5}):
        run_experiment(experiment_path, dataset_dir=tmp_path, output_dir=tmp_path, seeds=1, **options)
        step_counts.append(len(steps))
    assert step_counts == [2, 2, 4]


@pytest.mark.parametrize(("options", "message"), [({"budget": 0}, "budget=0"), ({"datasets": ["svhn"]}, "'svhn'")])
def test_invalid_options_are_rejected(options, message, experiment_path, tmp_path):
    with pytest.raises(UserError, match=message):
        run_experiment(experiment_path, dataset_dir=tmp_path, output_dir=tmp_path, **options)


def test_changed_data_is_not_scored_with_stored_results(steps, experiment_path, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_plot_curves", lambda *_: None)
    for content in (b"first", b"first", b"other"):
        write_bytes(tmp_path / "mnist/images", content)
        run_experiment(experiment_path, dataset_dir=tmp_path, output_dir=tmp_path, seeds=1)
    assert [step for step, _ in steps] == ["train", "evaluate"] * 2


def test_user_file_is_refused_before_any_run(steps, experiment_path, tmp_path):
    (tmp_path / "sweep.md").write_text("notes")
    with pytest.raises(UserError, match=r"sweep\.md: would be replaced"):
        run_experiment(experiment_path, dataset_dir=tmp_path, output_dir=tmp_path)
    assert steps == []


@pytest.mark.parametrize(
    ("overlays", "expected"),
    [
        ([], {"epochs": 33, "steps_per_epoch": 10, "network_def::widths": [8]}),
        ([OVERLAYS / "recipes/paper.yaml"], {"epochs": 5, "steps_per_epoch": None, "network_def::widths": None}),
    ],
)
def test_budget_shortens_the_recipe_epochs_unless_an_overlay_replaces_them(
    overlays, expected, steps, experiment_path, tmp_path, monkeypatch
):
    monkeypatch.setattr(tables, "_plot_curves", lambda *_: None)
    recipe = {"epochs": 33, "steps_per_epoch": 100, "network_def::widths": [8]}
    experiment_path.write_text(yaml.safe_dump(EXPERIMENT | {"recipe": recipe, "rows": {"EDL": {"method": "edl"}}}))
    run_experiment(experiment_path, dataset_dir=tmp_path, output_dir=tmp_path, budget=0.1, seeds=1, overlays=overlays)
    _, options = steps[0]
    assert {key: options.get(key) for key in expected} == expected


def test_paper_page_has_every_table_and_each_controller_run_has_ten_updates(steps, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_plot_curves", lambda *_: None)
    monkeypatch.setattr(tables, "_plot_actions_against_metrics", lambda *_: None)
    run_experiment(OVERLAYS / "experiments/paper.yaml", dataset_dir=tmp_path, output_dir=tmp_path, budget=0.1, seeds=1)
    page = (tmp_path / "paper.md").read_text(encoding="utf-8")
    assert re.findall(r"^## Table (\d+)", page, re.MULTILINE) == [str(number) for number in range(1, 11)]
    default_interval = PaperController(classes=2).interval
    update_counts = [
        (options["epochs"] - 1) // options.get("controller::interval", default_interval)
        for step, options in steps
        if step == "train"
    ]
    assert min(update_counts) == 10


def test_experiment_selects_the_bundle_and_the_default_seed_count(steps, experiment_path, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_plot_curves", lambda *_: None)
    experiment_path.write_text(yaml.safe_dump(EXPERIMENT | {"datasets": ["a"], "bundle": "segmentation", "seeds": 2}))
    run_experiment(experiment_path, dataset_dir=tmp_path, output_dir=tmp_path)
    trainings = [(options["seed"], options["dataset_dir"]) for step, options in steps if step == "train"]
    assert trainings == [(0, tmp_path / "a"), (1, tmp_path / "a")]


@pytest.mark.parametrize(
    "entries", [{"claims": [{"text": "Text", "column": "accuracy", "row": "EDL", "above": ["RED"]}]}, {"bundle": "RED"}]
)
def test_unknown_row_or_bundle_is_refused_before_any_run(entries, steps, experiment_path, tmp_path):
    experiment_path.write_text(yaml.safe_dump(EXPERIMENT | entries))
    with pytest.raises(UserError, match="'RED'"):
        run_experiment(experiment_path, dataset_dir=tmp_path, output_dir=tmp_path)
    assert steps == []
