from pathlib import Path

import pytest
from monai.data import DataLoader, MetaTensor
from monai.transforms import Compose, EnsureChannelFirstd, LoadImaged, ScaleIntensityd

from evseg.data.glas import GlasDataset
from evseg.data.synthetic import write_glands
from evseg.transforms.instances import InstanceCoreTargetd
from evseg.transforms.intensity import RandStainJitterd
from evseg.transforms.masks import DecodeMaskd
from evseg.utils.errors import UserError

KEYS = ["image", "label"]


@pytest.fixture(scope="module")
def root_dir(tmp_path_factory):
    root = tmp_path_factory.mktemp("glas")
    write_glands(root / "Warwick_QU_Dataset", train=10, test=2, shape=(32, 48))
    return root


def get_image_names(root_dir, section, **options):
    return {Path(item["image"]).stem for item in GlasDataset(root_dir, section, None, **options)}


def test_sections_partition_the_dataset(root_dir):
    training = get_image_names(root_dir, "training")
    validation = get_image_names(root_dir, "validation")
    assert (len(training), len(validation)) == (8, 2)
    assert training | validation == {f"train_{number}" for number in range(1, 11)}
    assert get_image_names(root_dir, "test") == {"testA_1", "testB_1"}
    assert get_image_names(root_dir, "validation", seed=1) != validation
    assert len(get_image_names(root_dir, "training", val_frac=0)) == 10


def test_default_transform_loads_the_files(root_dir):
    item = GlasDataset(root_dir, "test")[0]
    assert isinstance(item["image"], MetaTensor)
    assert item["label"].meta["filename_or_obj"].endswith("testA_1_anno.bmp")


def test_training_pipeline_collates_and_does_not_cache_the_stain_jitter(root_dir):
    transform = Compose(
        [
            LoadImaged(KEYS),
            EnsureChannelFirstd(KEYS),
            ScaleIntensityd("image"),
            InstanceCoreTargetd("label", margin=1),
            DecodeMaskd("label"),
            RandStainJitterd("image"),
        ]
    )
    dataset = GlasDataset(root_dir, "validation", transform)
    assert not dataset[0]["image"].equal(dataset[0]["image"])
    (batch,) = DataLoader(dataset, batch_size=2)
    assert batch["image"].shape == (2, 3, 48, 32)
    assert batch["label"].shape == batch["cores"].shape == (2, 1, 48, 32)
    assert batch["label"].unique().tolist() == [0, 1]
    assert batch["label"][batch["cores"] == 1].unique().tolist() == [1]


def test_invalid_arguments_and_missing_files_are_rejected(root_dir, tmp_path):
    with pytest.raises(UserError, match="section must be one of training, validation, test"):
        GlasDataset(root_dir, "train")
    with pytest.raises(UserError, match="val_frac"):
        GlasDataset(root_dir, "training", val_frac=20)
    with pytest.raises(UserError, match=r"root_dir: .* is not a directory"):
        GlasDataset(tmp_path / "missing", "training")
    with pytest.raises(UserError, match="contains no GlaS train files"):
        GlasDataset(tmp_path, "training")
    (tmp_path / "train_1_anno.bmp").touch()
    with pytest.raises(UserError, match="has no image"):
        GlasDataset(tmp_path, "training")
