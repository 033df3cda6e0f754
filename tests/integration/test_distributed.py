"""Training and evaluation with two CPU ranks under torchrun."""

import json
import shutil
from itertools import product

import numpy as np
import pytest
import torch
from helpers import (
    TINY_GLAS_OPTIONS,
    TORCHRUN,
    build_bundle_command,
    read_csv_rows,
    read_map,
    read_metrics,
    run_command,
    run_step,
)

INITIAL_KL_WEIGHT = 0.1


def test_ranks_share_weights_kl_weight_and_prior(gland_dataset, tmp_path):
    recorder = {"_target_": "helpers.RankStateRecorder", "directory": str(tmp_path), "controller": "@controller"}
    overlay_path = tmp_path / "recorder.json"
    overlay_path.write_text(json.dumps({"+train::handlers": [recorder]}))
    bundle = tmp_path / "model"
    options = TINY_GLAS_OPTIONS | {"dataset_dir": gland_dataset, "output_dir": bundle, "device": "cpu"}
    options |= {"kl_weight": INITIAL_KL_WEIGHT, "controller::decisions": 4}
    process = run_command(build_bundle_command("glas_segmentation", "train", TORCHRUN, [overlay_path], **options))
    assert process.returncode == 0, process.stderr
    assert [row["val_cases"] for row in read_csv_rows(bundle / "history.csv")] == ["4", "4"]
    assert (bundle / "models/model.pt").exists()
    assert sum(line.endswith(str(bundle)) for line in (process.stdout + process.stderr).splitlines()) == 1

    first, second = (torch.load(tmp_path / f"rank_{rank}.pt", weights_only=True) for rank in range(2))
    assert first["batch_sums"] != second["batch_sums"]
    torch.testing.assert_close(first["parameters"], second["parameters"], rtol=0, atol=0)
    assert first["kl_weight"] == second["kl_weight"]
    assert first["prior"] == second["prior"]
    assert first["kl_weight"] != pytest.approx(INITIAL_KL_WEIGHT)
    assert first["prior"] == [1.0, 1.0]  # the default controller keeps it uniform in segmentation


@pytest.mark.parametrize("case_count", [3, 1])
def test_two_rank_metrics_equal_single_process_metrics(case_count, gland_bundle, gland_dataset, tmp_path):
    dataset_dir = tmp_path / "data"
    dataset_dir.mkdir()
    for path in sorted(gland_dataset.glob("test*"))[: 2 * case_count]:
        shutil.copy(path, dataset_dir)
    options = {"dataset_dir": dataset_dir, "output_dir": tmp_path / "distributed", "device": "cpu"}
    process = run_command(build_bundle_command(gland_bundle, "evaluate", TORCHRUN, **options))
    assert process.returncode == 0, process.stderr

    metrics = read_metrics(tmp_path / "distributed")
    expected = read_metrics(run_step(gland_bundle, "evaluate", dataset_dir, tmp_path / "single", device="cpu"))
    assert metrics["cases"] == case_count
    tables = [read_csv_rows(tmp_path / name / "cases.csv") for name in ("distributed", "single")]
    assert [row["case"] for row in tables[0]] == [row["case"] for row in tables[1]]
    for name, value in expected.items():
        if not isinstance(value, dict):
            assert metrics[name] == pytest.approx(value, abs=1e-4), name


def test_two_ranks_divide_an_export_and_equal_one_process(grayscale_bundle, grayscale_dataset, tmp_path):
    images = grayscale_dataset / "images"
    overlay_path = tmp_path / "recorder.json"
    overlay_path.write_text(
        json.dumps({"+handlers": [{"_target_": "helpers.CaseRecorder", "directory": str(tmp_path)}]})
    )
    options = {"dataset_dir": images, "output_dir": tmp_path / "distributed", "device": "cpu", "precision": "float32"}
    process = run_command(build_bundle_command(grayscale_bundle, "inference", TORCHRUN, [overlay_path], **options))
    assert process.returncode == 0, process.stderr
    single = run_step(grayscale_bundle, "inference", images, tmp_path / "single", device="cpu", precision="float32")

    names = [row["case"] for row in read_csv_rows(single / "cases.csv")]
    first, second = ([path.stem for path in tmp_path.glob(f"*.{rank}")] for rank in range(2))
    assert sorted(first + second) == sorted(names)
    assert abs(len(first) - len(second)) <= 1
    assert [row["case"] for row in read_csv_rows(tmp_path / "distributed/cases.csv")] == names
    for name, kind in product(names, ("seg", "confidence", "uncertainty", "novelty")):
        actual = read_map(tmp_path / "distributed", name, kind)
        np.testing.assert_allclose(actual, read_map(single, name, kind), atol=1e-5)


def test_two_ranks_continue_an_export_and_record_their_files(grayscale_bundle, grayscale_dataset, tmp_path):
    images = shutil.copytree(grayscale_dataset / "images", tmp_path / "images")
    maps = run_step(grayscale_bundle, "inference", images, tmp_path / "maps", device="cpu")
    expected_rows = read_csv_rows(maps / "cases.csv")
    reused_time = (maps / "c1/c1_seg.png").stat().st_mtime_ns
    for name in ("c2", "c3"):
        shutil.rmtree(maps / name)
    options = {"dataset_dir": images, "output_dir": maps, "device": "cpu"}
    process = run_command(build_bundle_command(grayscale_bundle, "inference", TORCHRUN, **options))
    assert process.returncode == 0, process.stderr
    assert [row["case"] for row in read_csv_rows(maps / "cases.csv")] == [row["case"] for row in expected_rows]
    assert (maps / "c1/c1_seg.png").stat().st_mtime_ns == reused_time
    assert len(list(maps.glob("*/*_seg.png"))) == len(expected_rows)

    run_step(grayscale_bundle, "inference", images / "c0.png", maps, device="cpu")
    assert sorted(path.name for path in maps.glob("[!.]*")) == ["c0", "cases.csv", "report.html"]
