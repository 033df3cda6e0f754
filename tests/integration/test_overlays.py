"""Methods and networks as config overlays."""

import itertools

import numpy as np
import pytest
from helpers import (
    SHORT_RUN_OPTIONS,
    TINY_GLAS_OPTIONS,
    have_equal_weights,
    read_csv_rows,
    read_json,
    read_map,
    run_step,
    write_image_dataset,
)

import evseg

# By method: the head's activation, the fit term, the controller, and the final KL weight if no policy sets it.
METHODS = {
    "softmax": (None, "LogFit", "Controller", 0.0),
    "edl": ("relu", "SquaredErrorFit", "Annealed", 1.0),
    "red": ("exp", "RedFit", "Annealed", 1.0),
    "fixed": ("margin", "LogFit", "Controller", 1.0),
    "mpc_paper": ("relu", "DigammaFit", "PaperController", None),
    "mpc": ("margin", "LogFit", "PairedController", None),
}


@pytest.fixture(scope="module")
def method_bundles(gland_dataset, tmp_path_factory):
    bundles = {}
    for method in METHODS:
        # mpc is the default, so its overlay has a visible effect only after another one.
        overlays = ["methods/edl.yaml"] if method == "mpc" else []
        overlays.append(f"methods/{method}.yaml")
        output_dir = tmp_path_factory.mktemp(method)
        bundles[method] = run_step(
            "glas_segmentation", "train", gland_dataset, output_dir, overlays, **TINY_GLAS_OPTIONS
        )
    return bundles


@pytest.mark.parametrize("method", METHODS)
def test_method_overlay_sets_head_loss_and_controller(method, method_bundles):
    activation, fit_name, controller_name, expected_kl_weight = METHODS[method]
    bundle = method_bundles[method]
    config = read_json(bundle / "configs/train.json")
    assert getattr(evseg.load(bundle).head, "activation", None) == activation
    assert config["fit"]["_target_"] == f"evseg.losses.{fit_name}"
    assert config["controller"]["_target_"] == f"evseg.control.{controller_name}"

    kl_weights = [float(row["kl_weight"]) for row in read_csv_rows(bundle / "history.csv")]
    if expected_kl_weight is None:
        assert kl_weights[-1] != kl_weights[0]
    else:
        assert kl_weights[-1] == pytest.approx(expected_kl_weight)


def test_each_method_trains_different_weights(method_bundles):
    for first, second in itertools.combinations(METHODS, 2):
        assert not have_equal_weights(method_bundles[first], method_bundles[second]), (first, second)


def test_monai_network_trains_and_serves_as_start_from(tmp_path):
    class_values = np.array([0, 4, 300], np.uint16)
    dataset_dir = write_image_dataset(tmp_path / "data", encode_mask=lambda label: class_values[label])
    network_def = {"_target_": "monai.networks.nets.SegResNet", "spatial_dims": 2, "out_channels": "@num_classes"}
    options = SHORT_RUN_OPTIONS | {"network_def": network_def}
    parent = run_step("segmentation", "train", dataset_dir, tmp_path / "parent", **options)
    assert type(evseg.load(parent).network).__name__ == "SegResNet"

    options |= {"start_from": parent, "learning_rate": 1e-30}
    assert have_equal_weights(parent, run_step("segmentation", "train", dataset_dir, tmp_path / "child", **options))
    mask = read_map(run_step(parent, "inference", dataset_dir, tmp_path / "maps"), "c0")
    assert (mask.shape, mask.dtype) == ((32, 40), np.uint16)
    assert set(np.unique(mask)) <= set(class_values)
