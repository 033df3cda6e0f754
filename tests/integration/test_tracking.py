"""Logging to MLflow and TensorBoard, in local files."""

import pytest
from helpers import GRAYSCALE_BUNDLE_OPTIONS, get_config_path, have_equal_weights, read_csv_rows, read_metrics, run_step
from monai.bundle import run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from evseg.cli import main

CONTROLLER_METRICS = ("kl_weight", "prior_0", "reward")


@pytest.fixture(autouse=True)
def isolate_mlflow(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)  # it would override the database in output_dir
    monkeypatch.chdir(tmp_path)


def read_mlflow_metrics(output_dir):
    """Return the last value of each metric in the database that MONAI's default settings write."""
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{output_dir / 'mlruns.db'}")
    metrics = {}
    for mlflow_run in client.search_runs([client.get_experiment_by_name("monai_experiment").experiment_id]):
        metrics |= mlflow_run.data.metrics
    return metrics


def read_tensorboard_scalars(log_dir):
    accumulator = EventAccumulator(str(log_dir)).Reload()
    return {tag: [event.value for event in accumulator.Scalars(tag)] for tag in accumulator.Tags()["scalars"]}


def test_mlflow_records_training(grayscale_dataset, grayscale_bundle, tmp_path):
    bundle = tmp_path / "model"
    options = GRAYSCALE_BUNDLE_OPTIONS | {"dataset_dir": str(grayscale_dataset), "output_dir": str(bundle)}
    run(config_file=get_config_path("segmentation", "train"), logging_file=False, tracking="mlflow", **options)
    metrics = read_mlflow_metrics(bundle)
    last_epoch = read_csv_rows(bundle / "history.csv")[-1]
    assert "train_loss" in metrics
    for name in CONTROLLER_METRICS:
        assert metrics[name] == pytest.approx(float(last_epoch[name]), rel=1e-4)
    assert have_equal_weights(bundle, grayscale_bundle)


def test_mlflow_records_evaluation(grayscale_dataset, grayscale_bundle, tmp_path):
    scores = tmp_path / "scores"
    arguments = ["evaluate", str(grayscale_dataset), "-m", str(grayscale_bundle), "-o", str(scores)]
    assert main([*arguments, "--tracking", "mlflow"]) == 0
    metrics = read_mlflow_metrics(scores)
    for name in ("iou", "ece", "nll"):
        assert metrics[name] == pytest.approx(read_metrics(scores)[name])


def test_tensorboard_records_each_epoch(grayscale_dataset, grayscale_bundle, tmp_path):
    options = GRAYSCALE_BUNDLE_OPTIONS | {"tensorboard": "true"}
    bundle = run_step("segmentation", "train", grayscale_dataset, tmp_path / "model", **options)
    scalars = read_tensorboard_scalars(bundle / "tensorboard")
    history = read_csv_rows(bundle / "history.csv")
    for name in CONTROLLER_METRICS:
        assert scalars[name] == pytest.approx([float(row[name]) for row in history], rel=1e-4)
    assert have_equal_weights(bundle, grayscale_bundle)
    assert not (grayscale_bundle / "tensorboard").exists()
