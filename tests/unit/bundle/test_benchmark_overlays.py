import pytest
import torch
from monai.bundle import ConfigParser

from evseg.transforms import RandBatchAffine
from evseg.utils.resources import BUNDLES_DIRECTORY, find_overlay


def create_augmentations(dataset, **options):
    paths = [BUNDLES_DIRECTORY / "classification/configs/train.json", find_overlay("datasets", dataset)]
    parser = ConfigParser(ConfigParser.load_config_files(paths))
    parser.update(options)
    return parser.get_parsed_content("augmentations")


@pytest.mark.parametrize(("dataset", "shift"), [("cifar10", 2), ("cifar10_lt", 4)])
def test_light_augmentation_only_shifts_and_mirrors(dataset, shift):
    assert len(create_augmentations(dataset)) == 3
    (augmentation,) = create_augmentations(dataset, light_augmentation=True)
    images = torch.randn(8, 3, 32, 32)
    expected = RandBatchAffine(shift=shift, mirror=True)(images, torch.Generator().manual_seed(0))
    torch.testing.assert_close(augmentation(images, torch.Generator().manual_seed(0)), expected)
