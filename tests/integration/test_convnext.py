"""Color images get the ConvNeXt encoder, unless an option or a parent model has the ResNet."""

import huggingface_hub
import numpy as np
import pytest
import torch
from helpers import read_json, read_weights, run_step, write_image
from safetensors.torch import save_file

import evseg
from evseg.networks import ConvNeXtUNet, ResNetUNet

OPTIONS = {"epochs": 1, "steps_per_epoch": 2, "preset": "cpu", "plan::image_size": 64, "plan::batch_size": 2}


@pytest.fixture
def color_dataset(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(5):
        label = np.zeros((64, 64), np.uint8)
        label[index : index + 30] = 1
        write_image(tmp_path / f"data/images/c{index}.png", rng.integers(0, 255, (64, 64, 3), np.uint8))
        write_image(tmp_path / f"data/labels/c{index}.png", label)
    return tmp_path / "data"


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Replace the model hub by random weights, and return them by model id."""
    downloaded = {}

    def download_weights(model_id, file_name):
        network = (ConvNeXtUNet if "convnext" in model_id else ResNetUNet)(in_channels=3, out_channels=2)
        downloaded[model_id] = network.encoder.state_dict()
        save_file(downloaded[model_id], tmp_path / file_name)
        return str(tmp_path / file_name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_weights)
    return downloaded


def get_architecture(bundle):
    return read_json(bundle / "configs/train.json")["plan"]["architecture"]


def test_default_encoder_trains_and_is_inherited(color_dataset, downloads, tmp_path):
    parent = run_step("segmentation", "train", color_dataset, tmp_path / "parent", **OPTIONS)
    initial_weights = downloads.pop("timm/convnext_pico.d1_in1k")
    weights = read_weights(parent)
    for key, is_frozen in (
        ("stem.0.weight", True),
        ("stages.0.blocks.0.gamma", True),
        ("stages.1.blocks.0.gamma", False),
    ):
        assert torch.equal(weights[f"encoder.{key}"], initial_weights[key]) == is_frozen
    child = run_step("segmentation", "train", color_dataset, tmp_path / "child", start_from=parent, **OPTIONS)
    assert not downloads
    assert get_architecture(parent) == get_architecture(child) == "convnext_unet"
    assert evseg.load(child)(np.zeros((30, 41, 3), np.uint8)).novelty.shape == (30, 41)


@pytest.mark.parametrize("option", [{"pretrained": "timm/resnet18.a1_in1k"}, {"network::frozen_layers": ["layer1"]}])
def test_resnet_options_select_the_resnet_which_is_inherited(option, color_dataset, downloads, tmp_path):
    parent = run_step("segmentation", "train", color_dataset, tmp_path / "parent", **OPTIONS | option)
    child = run_step("segmentation", "train", color_dataset, tmp_path / "child", start_from=parent, **OPTIONS)
    assert list(downloads) == ["timm/resnet18.a1_in1k"]
    assert get_architecture(parent) == get_architecture(child) == "resnet_unet"


def test_glas_bundle_has_the_convnext_unless_an_option_or_a_parent_has_the_resnet(gland_dataset, downloads, tmp_path):
    def train_model(name, **options):
        options |= {"epochs": 1, "steps_per_epoch": 1, "plan::patch": [64, 64], "plan::scale": 0.25}
        return run_step("glas_segmentation", "train", gland_dataset, tmp_path / name, **options)

    assert get_architecture(train_model("default")) == "convnext_unet"
    parent = train_model("parent", pretrained="timm/resnet18.a1_in1k")
    assert get_architecture(parent) == get_architecture(train_model("child", start_from=parent)) == "resnet_unet"
