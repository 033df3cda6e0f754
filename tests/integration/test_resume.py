"""Interrupted training resumes exactly, and a finished model is never lost."""

import errno
import multiprocessing
import os
import random
import shutil
import time

import torch
from helpers import (
    GRAYSCALE_BUNDLE_OPTIONS,
    TINY_GENERIC_OPTIONS,
    get_error_message,
    have_equal_weights,
    read_csv_rows,
    run_step,
)

from evseg.handlers import LinearSchedule

KILL_COUNT = 20
POLL_INTERVAL_SECONDS = 0.002


def train_model(dataset_dir, output_dir, **options):
    """Train with the options of ``grayscale_bundle``."""
    return run_step("segmentation", "train", dataset_dir, output_dir, **GRAYSCALE_BUNDLE_OPTIONS | options)


def read_history(bundle):
    return [row | {"seconds": None} for row in read_csv_rows(bundle / "history.csv")]


def count_completed_epochs(output_dir):
    return len(read_history(output_dir)) if (output_dir / "history.csv").exists() else 0


def inject_fault(monkeypatch, iteration, fault):
    """Call ``fault(engine)`` instead of the learning rate schedule at the start of ``iteration``."""
    update_learning_rate = LinearSchedule.__call__

    def update_or_fail(schedule, engine):
        if engine.state.iteration == iteration:
            fault(engine)
        else:
            update_learning_rate(schedule, engine)

    monkeypatch.setattr(LinearSchedule, "__call__", update_or_fail)


def raise_disk_full(_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_runs_killed_at_random_times_resume_to_same_weights(grayscale_dataset, grayscale_bundle, tmp_path):
    context = multiprocessing.get_context("forkserver")  # imports the modules once for all runs
    context.set_forkserver_preload(["evseg.bundle", "matplotlib.backends.backend_agg", "torch._dynamo"])
    rng = random.Random(0)
    epoch_count = GRAYSCALE_BUNDLE_OPTIONS["epochs"]
    epochs_at_kill = set()
    for index in range(KILL_COUNT):
        output_dir = tmp_path / str(index)
        arguments = ("segmentation", "train", grayscale_dataset, output_dir)
        process = context.Process(target=run_step, args=arguments, kwargs=GRAYSCALE_BUNDLE_OPTIONS)
        process.start()
        # Waiting for an epoch makes the kill times independent of the machine's speed.
        target_epoch = rng.randrange(epoch_count + 1)
        while process.is_alive() and not (output_dir.exists() and count_completed_epochs(output_dir) >= target_epoch):
            time.sleep(POLL_INTERVAL_SECONDS)
        time.sleep(rng.uniform(0, 0.5 if target_epoch == epoch_count else 0.05))
        process.kill()
        process.join()
        epochs_at_kill.add(count_completed_epochs(output_dir))

        train_model(grayscale_dataset, output_dir)
        assert have_equal_weights(output_dir, grayscale_bundle)
        assert read_history(output_dir) == read_history(grayscale_bundle)
    assert len(epochs_at_kill) > 2


def test_paper_controller_resumes_between_rewards(grayscale_dataset, tmp_path, monkeypatch):
    def train_with_paper_controller(name):
        options = TINY_GENERIC_OPTIONS | {"epochs": 5}
        overlays = ["methods/mpc_paper.yaml"]
        return run_step("segmentation", "train", grayscale_dataset, tmp_path / name, overlays, **options)

    with monkeypatch.context() as patch:
        inject_fault(patch, 10, raise_disk_full)
        get_error_message(train_with_paper_controller, "interrupted")
    resumed = train_with_paper_controller("interrupted")
    assert read_history(resumed) == read_history(train_with_paper_controller("uninterrupted"))


def test_full_disk_preserves_last_checkpoint(grayscale_dataset, grayscale_bundle, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        inject_fault(patch, 10, lambda _: patch.setattr(os, "fsync", raise_disk_full))
        assert "No space left" in get_error_message(train_model, grayscale_dataset, tmp_path)
    assert "epochs" in get_error_message(train_model, grayscale_dataset, tmp_path, epochs=5)
    assert have_equal_weights(train_model(grayscale_dataset, tmp_path), grayscale_bundle)


def test_non_finite_weights_are_not_saved(grayscale_dataset, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        inject_fault(patch, 6, lambda engine: next(engine.network.parameters()).data.fill_(torch.nan))
        message = get_error_message(train_model, grayscale_dataset, tmp_path)
    assert "epoch 2" in message
    assert "learning_rate" in message
    state = torch.load(tmp_path / "resume/state.pt", weights_only=True)
    assert state["epoch"] == 1
    assert all(tensor.isfinite().all() for tensor in state["network"].values())
    assert count_completed_epochs(train_model(grayscale_dataset, tmp_path, learning_rate=1e-4)) == 4


def test_finished_model_is_replaced_only_with_overwrite(grayscale_dataset, grayscale_bundle, tmp_path):
    bundle = shutil.copytree(grayscale_bundle, tmp_path / "model")
    assert "--overwrite" in get_error_message(train_model, grayscale_dataset, bundle, seed=1)
    assert have_equal_weights(train_model(grayscale_dataset, bundle), grayscale_bundle)
    assert not have_equal_weights(train_model(grayscale_dataset, bundle, seed=1, overwrite=True), grayscale_bundle)


def test_disk_cache_does_not_change_weights(grayscale_dataset, grayscale_bundle, tmp_path):
    assert have_equal_weights(train_model(grayscale_dataset, tmp_path, cache_gb=1e-5), grayscale_bundle)
