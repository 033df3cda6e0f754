"""CUDA results match CPU results. The other tests also use a GPU if one is available."""

import numpy as np
import pytest
import torch
from helpers import TINY_GLAS_OPTIONS, read_csv_rows, read_metrics, read_weights, run_step

import evseg

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")


def test_cuda_graph_training_matches_cpu(gland_dataset, tmp_path):
    step_count = TINY_GLAS_OPTIONS["epochs"] * TINY_GLAS_OPTIONS["steps_per_epoch"]
    losses = {}
    for device in ("cpu", "cuda"):
        options = TINY_GLAS_OPTIONS | {"device": device}
        bundle = run_step("glas_segmentation", "train", gland_dataset, tmp_path / device, **options)
        assert read_weights(bundle)["encoder.bn1.num_batches_tracked"] == step_count
        history = read_csv_rows(bundle / "history.csv")
        losses[device] = [float(row[column]) for row in history for column in ("loss", "val_nll")]
    assert losses["cuda"] == pytest.approx(losses["cpu"], rel=0.02)


@pytest.mark.parametrize("prefix", ["gland", "volume"])
def test_metrics_do_not_depend_on_device(prefix, request, tmp_path):
    bundle = request.getfixturevalue(f"{prefix}_bundle")
    dataset_dir = request.getfixturevalue(f"{prefix}_dataset")
    cpu_metrics = read_metrics(run_step(bundle, "evaluate", dataset_dir, tmp_path / "cpu", device="cpu"))
    cuda_metrics = read_metrics(run_step(bundle, "evaluate", dataset_dir, tmp_path / "cuda", device="cuda"))
    for name in ("iou", "ece", "mue", "nll"):
        assert cuda_metrics[name] == pytest.approx(cpu_metrics[name], abs=1e-3)


def test_float32_maps_do_not_depend_on_device(gland_bundle, gland_image):
    cpu_maps = evseg.load(gland_bundle, device="cpu")(gland_image)
    cuda_maps = evseg.load(gland_bundle, device="cuda")(gland_image)
    np.testing.assert_allclose(cuda_maps.uncertainty, cpu_maps.uncertainty, atol=1e-4)
