"""``train --folds``: the members, their out-of-fold scores, the distilled model and the ensemble."""

import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import (
    TINY_GENERIC_OPTIONS,
    TORCHRUN,
    build_bundle_command,
    get_error_message,
    have_equal_weights,
    read_csv_rows,
    read_image,
    read_json,
    read_map,
    read_metrics,
    run_command,
    run_step,
    write_image,
    write_image_dataset,
)

import evseg
from evseg.bundle import CrossValidation, get_model_name, members
from evseg.bundle.load import load_calibrations
from evseg.cli import main
from evseg.handlers import LinearSchedule
from evseg.utils.errors import UserError

OPTIONS = TINY_GENERIC_OPTIONS | {"folds": 2, "steps_per_epoch": 10, "controller::decisions": 2, "device": "cpu"}
MEMBER_PATHS = ("folds/0", "folds/1")


def train_model(dataset_dir, output_dir, **options):
    return run_step("segmentation", "train", dataset_dir, output_dir, **OPTIONS | options)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_image_dataset(tmp_path_factory.mktemp("dataset"), case_count=14)


@pytest.fixture(scope="module")
def bundle(dataset, tmp_path_factory):
    return train_model(dataset, tmp_path_factory.mktemp("bundle"))


def test_each_training_case_is_scored_by_the_member_that_held_it_out(bundle, dataset, tmp_path):
    training_names = read_json(bundle / "split.json")["train"]
    rows = read_csv_rows(bundle / "folds/cases.csv")
    assert sorted(row["case"] for row in rows) == sorted(training_names)
    assert read_metrics(bundle / "folds")["dice"] == pytest.approx(np.mean([float(row["dice"]) for row in rows]))
    for index, path in enumerate(MEMBER_PATHS):
        expected = {row["case"]: float(row["dice"]) for row in rows if row["fold"] == str(index)}
        assert set(read_json(bundle / path / "split.json")["train"]) == set(training_names) - expected.keys()
        member_rows = read_csv_rows(run_step(bundle / path, "evaluate", dataset, tmp_path / path) / "cases.csv")
        assert {row["case"]: float(row["dice"]) for row in member_rows if row["case"] in expected} == expected


def test_audit_predicts_each_training_case_out_of_fold(bundle, dataset, tmp_path):
    rows = read_csv_rows(run_step(bundle, "audit", dataset, tmp_path) / "cases.csv")
    assert len(rows) == 14
    expected_rows = read_csv_rows(bundle / "folds/cases.csv")
    expected_folds = {row["case"]: row["fold"] for row in expected_rows}
    assert {row["case"]: row["fold"] for row in rows if row["fold"]} == expected_folds
    expected_dice = {row["case"]: float(row["dice"]) for row in expected_rows}
    assert {row["case"]: float(row["dice"]) for row in rows if row["fold"]} == pytest.approx(expected_dice, abs=1e-5)


def test_separate_jobs_give_the_same_models(bundle, dataset, tmp_path):
    train_model(dataset, tmp_path, fold=1)
    assert sorted(path.name for path in tmp_path.glob("**/models")) == ["models"]
    modification_time = (tmp_path / "folds/1/models/model.pt").stat().st_mtime_ns
    train_model(dataset, tmp_path)
    assert (tmp_path / "folds/1/models/model.pt").stat().st_mtime_ns == modification_time
    assert all(have_equal_weights(tmp_path / path, bundle / path) for path in (*MEMBER_PATHS, "."))


def test_run_resumes_within_a_member_and_within_the_distillation(bundle, dataset, tmp_path, monkeypatch):
    update_learning_rate = LinearSchedule.__call__
    iterations = []

    def update_or_fail(schedule, engine):
        iterations.append(engine.state.iteration)
        if len(iterations) in (35, 60):
            raise UserError("Interrupted.")
        update_learning_rate(schedule, engine)

    monkeypatch.setattr(LinearSchedule, "__call__", update_or_fail)
    for unfinished_path in ("folds/1", "."):
        assert "Interrupted." in get_error_message(train_model, dataset, tmp_path, overwrite=True)
        assert (tmp_path / unfinished_path / "resume/state.pt").exists()
    train_model(dataset, tmp_path, overwrite=True)
    assert len(iterations) == 70
    assert have_equal_weights(tmp_path, bundle)


def test_resumed_run_keeps_the_folds_of_rare_classes(tmp_path, monkeypatch):
    dataset = write_image_dataset(tmp_path / "dataset", case_count=14)
    for index in range(6):
        path = dataset / f"labels/c{index}.png"
        write_image(path, read_image(path) * np.uint8(2 + index))
    assignments = []

    def record_folds(cross_validation, *arguments):
        assignments.append([[case.name for case in fold] for fold in cross_validation.folds])
        raise UserError("Interrupted.")

    monkeypatch.setattr(CrossValidation, "train_members", record_folds)
    for _ in range(2):
        assert "Interrupted." in get_error_message(train_model, dataset, tmp_path / "model", masks="classes")
    assert assignments[0] == assignments[1]


def test_ranks_train_the_members_of_a_single_process(bundle, dataset, tmp_path):
    options = OPTIONS | {"dataset_dir": dataset, "output_dir": tmp_path}
    process = run_command(build_bundle_command("segmentation", "train", TORCHRUN, **options))
    assert process.returncode == 0, process.stderr
    assert read_metrics(tmp_path / "folds")["nll"] == pytest.approx(read_metrics(bundle / "folds")["nll"], abs=1e-3)
    assert (tmp_path / "models/model.pt").exists()


def test_ensemble_averages_the_members_with_a_calibration_of_its_own(bundle, dataset, tmp_path):
    images = torch.randn(1, 1, 32, 32)
    ensemble = evseg.load(bundle, ensemble=True)
    with torch.no_grad():
        expected = sum(evseg.load(bundle / path).network(images) for path in MEMBER_PATHS) / 2
        torch.testing.assert_close(ensemble.network(images), expected)
    assert (ensemble.calibration.members, evseg.load(bundle).calibration.members) == (2, 0)

    image_path = dataset / "images/c0.png"
    maps = ensemble(image_path)
    assert maps.novelty is not None
    output_dir = run_step(bundle, "inference", image_path, tmp_path / "maps", ensemble=True)
    np.testing.assert_array_equal(read_map(output_dir, "c0"), maps.seg)
    scores = [run_step(bundle, "evaluate", dataset, tmp_path / str(flag), ensemble=flag) for flag in (False, True)]
    assert read_metrics(scores[0])["nll"] != read_metrics(scores[1])["nll"]


@pytest.mark.parametrize("path", [".", MEMBER_PATHS[0]])
def test_fine_tuning_on_a_review_does_not_inherit_the_folds(path, bundle, dataset, tmp_path):
    image_path = write_image(tmp_path / "new.png", read_image(dataset / "images/c0.png")[::-1])
    maps = run_step(bundle, "inference", image_path, tmp_path / "maps")
    write_image(maps / "new/new_seg.png", 1 - read_image(dataset / "labels/c0.png")[::-1])
    options = ["--reviewed", maps, "--start_from", bundle / path, "-o", tmp_path / "tuned", "--epochs", 1]
    assert main(["train", str(dataset), *map(str, options)]) == 0
    assert "new" in read_json(tmp_path / "tuned/split.json")["train"]
    assert not (tmp_path / "tuned/folds").exists()


def test_retraining_without_folds_removes_the_members(bundle, dataset, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "model")
    train_model(dataset, copy, folds=None, overwrite=True)
    assert not list(copy.glob("folds/**/*.*"))
    assert "--folds" in get_error_message(evseg.load, copy, ensemble=True)


def test_finished_model_never_uses_the_members_of_another_run(bundle, dataset, tmp_path, monkeypatch):
    copy = shutil.copytree(bundle, tmp_path / "model")
    assert "replaced member" in get_error_message(train_model, dataset, copy, fold=0, overwrite=True, seed=1)
    assert have_equal_weights(copy / MEMBER_PATHS[0], bundle / MEMBER_PATHS[0])

    monkeypatch.setattr(CrossValidation, "score_members", Mock(side_effect=UserError("Interrupted.")))
    assert "Interrupted." in get_error_message(train_model, dataset, copy, overwrite=True, seed=1, epochs=1)
    assert "unfinished" in get_error_message(evseg.load, copy, ensemble=True)


def test_lower_learning_rate_keeps_the_finished_members(bundle, dataset, tmp_path):
    shutil.copytree(bundle / "folds/0", tmp_path / "folds/0")
    train_model(dataset, tmp_path, learning_rate=1e-4)
    assert [have_equal_weights(tmp_path / path, bundle / path) for path in MEMBER_PATHS] == [True, False]


def test_member_of_other_settings_is_refused(bundle, dataset, tmp_path):
    shutil.copytree(bundle / "folds/0", tmp_path / "folds/0")
    assert "differs in: epochs" in get_error_message(train_model, dataset, tmp_path, epochs=3)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"folds": 1}, "folds"),
        ({"fold": 2}, "fold=2"),
        ({"folds": None, "fold": 0}, "fold=0"),
        ({"folds": 30}, "fewer"),
    ],
)
def test_invalid_folds_are_refused(options, expected, dataset, tmp_path):
    assert expected in get_error_message(train_model, dataset, tmp_path, **options)


def test_ensemble_has_a_distinct_model_name(bundle):
    assert "ensemble of 2" in get_model_name(bundle, ensemble=True)
    assert get_model_name(bundle, ensemble=True).split()[-1] != get_model_name(bundle).split()[-1]


def test_recalibration_on_the_training_data_is_out_of_fold(bundle, dataset, tmp_path):
    copy = run_step(bundle, "calibrate", dataset, tmp_path, device="cpu")
    (actual,), (expected, _) = load_calibrations(copy), load_calibrations(bundle)
    assert actual.scaling.scale == pytest.approx(expected.scaling.scale, rel=1e-3)
    assert actual.review.threshold == pytest.approx(expected.review.threshold, rel=1e-3)


def test_recalibration_with_new_cases_does_not_use_the_members(bundle, tmp_path, monkeypatch):
    dataset = write_image_dataset(tmp_path / "dataset", case_count=16)
    monkeypatch.setattr(members, "create_members", Mock(side_effect=AssertionError))
    copy = run_step(bundle, "calibrate", dataset, tmp_path / "copy", device="cpu")
    case_counts = [len(read_json(path / "split.json")["validation"]) for path in (bundle, copy)]
    assert case_counts[1] > case_counts[0]


def interrupt_training(monkeypatch, dataset, output_dir, **options):
    with monkeypatch.context() as patch:
        patch.setattr(LinearSchedule, "__call__", Mock(side_effect=UserError("Interrupted.")))
        assert "Interrupted." in get_error_message(train_model, dataset, output_dir, **options)


def test_interrupted_overwrite_resumes_without_the_option(bundle, dataset, tmp_path, monkeypatch):
    copy = shutil.copytree(bundle, tmp_path / "model")
    interrupt_training(monkeypatch, dataset, copy, overwrite=True)
    train_model(dataset, copy)
    assert all(have_equal_weights(copy / path, bundle / path) for path in (".", *MEMBER_PATHS))


def test_unstarted_member_has_the_learning_rate_of_the_resumed_run(dataset, tmp_path, monkeypatch):
    interrupt_training(monkeypatch, dataset, tmp_path, learning_rate=0.0005)
    train_model(dataset, tmp_path)
    for path in (".", *MEMBER_PATHS):
        assert read_json(tmp_path / path / "configs/train.json")["learning_rate"] == 0.0005
