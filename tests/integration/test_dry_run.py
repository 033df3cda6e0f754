"""``--dry_run`` checks and reports a dataset, and neither trains nor downloads."""

import numpy as np
import pytest
from helpers import (
    build_bundle_command,
    get_error_message,
    read_image,
    run_command,
    run_step,
    write_image,
    write_image_dataset,
)

from evseg.cli import main


def list_visible_files(directory):
    return [path.name for path in directory.rglob("[!.]*")]


def test_monai_command_reports_cases_classes_split_and_plan(volume_dataset, tmp_path):
    command = build_bundle_command("segmentation", "train", dataset_dir=volume_dataset, output_dir=tmp_path)
    process = run_command([*command, "--dry_run"])
    assert process.returncode == 0, process.stderr
    lines = [" ".join(line.split()) for line in process.stdout.splitlines()]
    assert sum("imagesTr" in line and "labelsTr" in line for line in lines) == 12
    assert "test 2 cases" in lines
    assert any(line.startswith("dark (mask value 7): train 8,") for line in lines)
    assert any(line.startswith("Plan: intensity = mri (guessed: ") for line in lines)
    assert list_visible_files(tmp_path) == ["contact_sheet.png"]
    assert np.ptp(read_image(tmp_path / "contact_sheet.png")[..., :3], axis=-1).max() > 100  # the masks are in color


@pytest.mark.parametrize("bundle", ["segmentation", "glas_segmentation"])
def test_pretrained_weights_are_not_downloaded(bundle, gland_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: pytest.fail("downloaded"))
    arguments = ["train", str(gland_dataset), "-o", str(tmp_path), "--bundle", bundle, "--masks", "instances"]
    assert main([*arguments, "--split::resplit", "true", "--dry_run"]) == 0
    assert list_visible_files(tmp_path) == ["contact_sheet.png"]


def test_classification_writes_a_sheet_and_downloads_no_benchmark(tmp_path):
    for index in range(12):
        write_image(tmp_path / "data" / ["$a$", "b"][index % 2] / f"{index}.png", np.full((8, 8), index, np.uint8))
    output_dir = run_step("classification", "train", tmp_path / "data", tmp_path / "output", dry_run=True)
    assert list_visible_files(output_dir) == ["contact_sheet.png"]
    arguments = ("classification", "train", tmp_path / "mnist", output_dir, ["datasets/mnist.yaml"])
    assert "does not download" in get_error_message(run_step, *arguments, dry_run=True)


def test_invalid_component_is_reported_and_training_may_follow(tmp_path):
    arguments = ("segmentation", "train", write_image_dataset(tmp_path / "data"), tmp_path / "model")
    assert "widths" in get_error_message(run_step, *arguments, dry_run=True, **{"network_def::widths": [4]})
    run_step(*arguments, dry_run=True)
    assert (run_step(*arguments, epochs=1, steps_per_epoch=1) / "models/model.pt").exists()
