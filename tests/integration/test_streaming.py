"""Each step gives the same results whether its logits are tensors or streams."""

import numpy as np
import pytest
from helpers import assert_json_contains, read_csv_rows, read_json, read_map, run_step

from evseg import logit_stream
from evseg.inferers import FlipSlidingWindowInferer, sliding_window


@pytest.fixture(params=["gland", "volume"])
def run_both_ways(request, tmp_path, monkeypatch):
    """Return a function that runs a step with tensors and then with streams, and returns both output directories."""
    bundle = request.getfixturevalue(f"{request.param}_bundle")
    dataset_dir = request.getfixturevalue(f"{request.param}_dataset")

    def run_step_twice(step):
        source = dataset_dir
        if step == "inference":
            source = min(path for path in dataset_dir.rglob("*.*") if path.suffix in (".bmp", ".gz"))
        tensor_directory = run_step(bundle, step, source, tmp_path / "tensors", precision="float32")
        monkeypatch.setattr(logit_stream, "MAX_TENSOR_LOGITS", 0)
        monkeypatch.setattr(logit_stream, "_MAX_BLOCK_LOGITS", 2**13)
        monkeypatch.setattr(sliding_window, "_BUFFER_LOGITS_PER_PIXEL", 0)
        monkeypatch.setattr(sliding_window, "_MIN_BUFFER_LOGITS", 2**15)
        if step != "calibrate":  # the density is fitted to crops, through the tensor path
            monkeypatch.setattr(FlipSlidingWindowInferer, "__call__", None)
        return tensor_directory, run_step(bundle, step, source, tmp_path / "streams", precision="float32")

    return run_step_twice


def test_evaluation_is_equal(run_both_ways):
    expected, actual = (read_json(directory / "metrics.json") for directory in run_both_ways("evaluate"))
    assert_json_contains(actual, expected)


def test_calibration_is_equal(run_both_ways):
    expected, actual = (read_json(directory / "models/calibration.json") for directory in run_both_ways("calibrate"))
    assert_json_contains(actual, expected)


def test_export_is_equal(run_both_ways):
    directories = run_both_ways("inference")
    (expected,), (actual,) = (read_csv_rows(directory / "cases.csv") for directory in directories)
    assert float(actual["predicted_dice"]) == pytest.approx(float(expected["predicted_dice"]), abs=1e-5)
    for kind in ("seg", "confidence", "uncertainty", "review", "novelty"):
        is_equal = np.isclose(*(read_map(path, actual["case"], kind) for path in directories), atol=1e-4)
        assert np.count_nonzero(~is_equal) <= (kind == "review"), kind  # one pixel's score is the threshold itself
