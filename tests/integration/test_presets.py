"""A preset is stored resolved, and the slice-wise pretrained network trains, exports and calibrates."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import TINY_GENERIC_OPTIONS, generate_blobs, read_json, read_weights, run_step, write_volume

import evseg
from evseg.bundle import resolve_preset
from evseg.networks import ResNetUNet


@pytest.mark.parametrize(
    ("device", "gigabytes", "expected"), [("cpu", 80, "cpu"), ("cuda", 8, "small_gpu"), ("cuda", 24, "gpu")]
)
def test_auto_preset_follows_the_device(device, gigabytes, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gigabytes * 2**30))
    assert resolve_preset(device=device) == expected
    assert resolve_preset("small_gpu", device=device) == "small_gpu"


def test_gpu_preset_trains_on_a_cpu_and_is_inherited(grayscale_dataset, tmp_path):
    options = TINY_GENERIC_OPTIONS | {"device": "cpu", "plan::batch_size": 2}
    del options["steps_per_epoch"]
    options["plan::steps_per_epoch"] = 3
    parent = run_step("segmentation", "train", grayscale_dataset, tmp_path / "parent", preset="gpu", **options)
    child = run_step("segmentation", "train", grayscale_dataset, tmp_path / "child", start_from=parent, **options)
    for bundle in (parent, child):
        config = read_json(bundle / "configs/train.json")
        assert (config["plan"]["preset"], config["steps_per_epoch"]) == ("gpu", 3)
        assert config["network_def"]["supervision_heads"] == 2
    assert evseg.load(child)(np.zeros((30, 41), np.uint8)).novelty.shape == (30, 41)


def test_thick_slices_train_with_the_pretrained_encoder(tmp_path):
    rng = np.random.default_rng(0)
    affine = np.diag([1, 1, 8, 1])
    for index in range(5):
        image, label = (np.repeat(array[..., None], 3, 2) for array in generate_blobs(rng, (96, 100)))
        write_volume(tmp_path / f"data/images/c{index}.nii", image, affine)
        write_volume(tmp_path / f"data/labels/c{index}.nii", label, affine)
    encoder_weights = ResNetUNet(in_channels=3, out_channels=2, widths=[4] * 4).encoder.state_dict()
    torch.save(encoder_weights, tmp_path / "encoder.pt")
    options = {"network_def::widths": [4] * 4, "network_def::decoder_widths": [4] * 4, "preset": "cpu"}
    options |= {"epochs": 1, "steps_per_epoch": 2, "pretrained": str(tmp_path / "encoder.pt")}
    bundle = run_step("segmentation", "train", tmp_path / "data", tmp_path / "model", **options)

    expected_stem = encoder_weights["conv1.weight"].sum(1, keepdim=True)
    torch.testing.assert_close(read_weights(bundle)["encoder.conv1.weight"], expected_stem)
    model = evseg.load(bundle)
    assert model.plan.slice_axis == 2
    maps = model(image, affine)
    assert maps.seg.shape == maps.novelty.shape == image.shape
