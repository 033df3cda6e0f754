"""Bundles under MONAI's tools: verification, loading, TorchScript export and MONAI Label."""

import json

import numpy as np
import pytest
import torch
from helpers import get_config_path, read_json, read_map, read_weights
from monai.bundle import ConfigParser, ConfigWorkflow, ckpt_export, load, verify_metadata, verify_net_in_out

import evseg
from evseg.cli import main
from evseg.data.synthetic import write_glands
from evseg.utils.resources import BUNDLES_DIRECTORY, SHIPPED_MODEL

BUNDLE_NAMES = sorted(path.name for path in BUNDLES_DIRECTORY.iterdir() if path.is_dir())
MODEL_CONFIG_IDS = ("network_def", "head", "inferer", "separate", "source", "plan")


@pytest.fixture
def schema_path(tmp_path):
    """A schema with the keys that MONAI's schema requires, so that the tests download nothing."""
    tensor_schema = {"required": ["type", "format", "num_channels", "spatial_shape", "dtype", "value_range"]}
    data_format_schema = {key: {"additionalProperties": tensor_schema} for key in ("inputs", "outputs")}
    required_keys = ["schema", "task", "description", "authors", "copyright", "network_data_format", "version"]
    required_keys += [f"{name}_version" for name in ("monai", "pytorch", "numpy", "required_packages")]
    schema = {"required": required_keys, "properties": {"network_data_format": {"properties": data_format_schema}}}
    path = tmp_path / "schema.json"
    path.write_text(json.dumps(schema))
    return str(path)


@pytest.fixture
def shipped_bundle():
    return SHIPPED_MODEL


@pytest.mark.parametrize("name", BUNDLE_NAMES)
def test_built_in_bundle_has_valid_metadata(name, schema_path):
    verify_metadata(get_config_path(name, "metadata"), filepath=schema_path)


@pytest.mark.parametrize("name", BUNDLE_NAMES)
def test_all_steps_of_a_bundle_define_the_same_model(name):
    configs = [read_json(get_config_path(name, step)) for step in ("evaluate", "inference", "calibrate")]
    train_config = read_json(get_config_path(name, "train"))
    for config_id in MODEL_CONFIG_IDS:
        # An id that is null before training, such as the plan, is derived by train.json only.
        # The GlaS bundle's train.json derives network_def too, since an option may select the ResNet.
        is_derived = configs[0].get(config_id) is None or (name, config_id) == ("glas_segmentation", "network_def")
        compared = configs if is_derived else [*configs, train_config]
        values = [config[config_id] for config in compared if config_id in config]
        assert all(value == values[0] for value in values), config_id


def test_monai_loads_the_shipped_weights_into_the_network_of_train_json():
    network = load(SHIPPED_MODEL.name, bundle_dir=SHIPPED_MODEL.parent, device="cpu")
    assert network.state_dict().keys() == read_weights(SHIPPED_MODEL).keys()


def test_trained_bundle_passes_verification_and_loads(gland_bundle, schema_path):
    metadata_path = get_config_path(gland_bundle, "metadata")
    verify_metadata(metadata_path, filepath=schema_path)
    verify_net_in_out("network_def", metadata_path, get_config_path(gland_bundle, "inference"), device="cpu")
    network = load(gland_bundle.name, bundle_dir=gland_bundle.parent, device="cpu").eval()
    image = torch.randn(1, 3, 50, 70)
    expected = evseg.load(gland_bundle, device="cpu").network(image)
    torch.testing.assert_close(network(image), expected, atol=1e-4, rtol=1e-4)


def test_trained_bundle_stores_format_2_with_resolved_network(volume_bundle):
    assert read_json(get_config_path(volume_bundle, "metadata"))["evseg_format"] == 2
    for step in ("train", "evaluate", "inference", "calibrate"):
        network_def = read_json(get_config_path(volume_bundle, step))["network_def"]
        network = ConfigParser({"network_def": network_def}).get_parsed_content("network_def")
        network.load_state_dict(read_weights(volume_bundle))


@pytest.mark.parametrize(("step", "workflow_type"), [("train", "train"), ("inference", "infer")])
def test_trained_bundle_has_required_properties(step, workflow_type, gland_bundle, gland_dataset):
    config_path = get_config_path(gland_bundle, step)
    workflow = ConfigWorkflow(
        config_path, logging_file=False, workflow_type=workflow_type, dataset_dir=str(gland_dataset)
    )
    workflow.initialize()
    assert workflow.check_properties() == []


@pytest.mark.parametrize(
    ("bundle_fixture", "input_shape"), [("gland_bundle", (1, 3, 50, 70)), ("volume_bundle", (1, 1, 16, 16, 16))]
)
def test_ckpt_export_writes_equivalent_torchscript(bundle_fixture, input_shape, request, tmp_path):
    bundle = request.getfixturevalue(bundle_fixture)
    script_path = tmp_path / "model.ts"
    ckpt_export(
        net_id="network_def",
        filepath=str(script_path),
        ckpt_file=str(bundle / "models/model.pt"),
        meta_file=get_config_path(bundle, "metadata"),
        config_file=get_config_path(bundle, "inference"),
    )
    image = torch.randn(input_shape)
    expected = evseg.load(bundle, device="cpu").network(image)
    torch.testing.assert_close(torch.jit.load(script_path).eval()(image), expected, atol=1e-4, rtol=1e-4)


@pytest.fixture
def large_gland_dataset(tmp_path):
    """Glands at the size that the shipped model was trained on."""
    return write_glands(tmp_path / "large_glands", train=0, test=1, shape=(384, 384))


@pytest.mark.parametrize(
    ("bundle_fixture", "dataset_fixture", "file_name"),
    [
        ("gland_bundle", "gland_dataset", "testA_1.bmp"),
        ("shipped_bundle", "large_gland_dataset", "testA_1.bmp"),
        ("volume_bundle", "volume_dataset", "imagesTr/v1.nii.gz"),
    ],
)
def test_monai_label_pipeline_matches_predict(bundle_fixture, dataset_fixture, file_name, request, tmp_path):
    """MONAI Label uses a plain ``ConfigParser``: it runs no workflow, no ``initialize`` and no engine."""
    bundle = request.getfixturevalue(bundle_fixture)
    image_path = request.getfixturevalue(dataset_fixture) / file_name
    parser = ConfigParser()
    parser.read_config(get_config_path(bundle, "inference"))
    parser["bundle_root"] = str(bundle)
    network = parser.get_parsed_content("network_def").eval()
    network.load_state_dict(read_weights(bundle))

    data = parser.get_parsed_content("preprocessing")({"image": str(image_path)})
    with torch.no_grad():
        data["pred"] = parser.get_parsed_content("inferer")(data["image"][None], network)[0]
    data = parser.get_parsed_content("postprocessing")(data)

    assert main(["predict", str(image_path), "-m", str(bundle), "-o", str(tmp_path), "--device", "cpu"]) == 0
    expected = read_map(tmp_path, image_path.name.split(".")[0])
    assert len(np.unique(expected)) > 1
    np.testing.assert_array_equal(np.asarray(data["pred"])[0], expected)
