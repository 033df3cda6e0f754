from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import read_image, write_image, write_image_dataset

from evseg.data import CachedCaseDataset, find_labeled_cases, select_subset
from evseg.data.split import Split
from evseg.plan import Plan
from evseg.transforms import Preprocessd
from evseg.transforms.instances import compute_core_target
from evseg.utils.errors import UserError
from evseg.utils.labels import IGNORE_INDEX

PLAN = Plan(channels=1, class_names=["background", "object"], mean=[0], std=[1], patch=[8, 8], scale=0.5)


@pytest.fixture
def cases(tmp_path):
    return find_labeled_cases(write_image_dataset(tmp_path / "dataset", case_count=4))


def create_dataset(split, **options):
    return CachedCaseDataset(split=split, preprocessing=Preprocessd("image", PLAN), plan=PLAN, **options)


def test_image_is_resampled_and_label_keeps_its_resolution(cases):
    sample = create_dataset(Split(train=cases))[cases[0].name]
    assert sample.image.shape == (1, 16, 20)
    np.testing.assert_array_equal(sample.targets[0], read_image(cases[0].label))
    (locations,) = sample.class_locations
    rows, columns = ((locations + 1) / 2 * torch.tensor([32, 40])).long().T
    assert sample.targets[0, rows, columns].all()


def test_test_cases_are_not_loaded_by_default(cases):
    split = Split(train=cases[:2], validation=cases[2:3], test=cases[3:])
    dataset = create_dataset(split)
    assert [sample.case for sample in select_subset(dataset, split=split, roles=["validation"])] == cases[2:3]
    with pytest.raises(KeyError):
        dataset[cases[3].name]


def test_cases_beyond_cache_limit_are_read_from_scratch_file(cases, tmp_path):
    scratch_directory = tmp_path / "scratch"
    cached = create_dataset(Split(train=cases), scratch_directory=scratch_directory)
    assert not scratch_directory.exists()
    streamed = create_dataset(Split(train=cases), scratch_directory=scratch_directory, cache_gb=1e-5)
    assert scratch_directory.exists()
    for case in cases:
        assert torch.equal(streamed[case.name].image, cached[case.name].image)
        assert torch.equal(streamed[case.name].targets, cached[case.name].targets)


def test_instance_and_core_targets_follow_the_label(cases):
    instances = np.zeros((32, 40), np.uint8)
    instances[2:14, 2:14] = 1
    instances[18:30, 20:32] = 2
    write_image(cases[0].label, instances.clip(0, 1))
    dataset = create_dataset(Split(train=cases[:1]), instances=True, core_margin=2)
    targets = dict(zip(dataset.target_keys, dataset[cases[0].name].targets.numpy(), strict=True))
    np.testing.assert_array_equal(targets["instances"], instances)
    np.testing.assert_array_equal(targets["cores"], compute_core_target(instances, margin=2))


def test_pixels_outside_roi_are_ignored(cases, tmp_path):
    roi = np.uint8(np.indices((32, 40))[1] < 25)
    case = replace(cases[0], roi=write_image(tmp_path / "roi.png", roi))
    label = create_dataset(Split(train=[case]))[case.name].targets[0]
    np.testing.assert_array_equal(label != IGNORE_INDEX, roi)


def test_all_corrupt_files_are_reported_together(cases):
    for case in cases[1:3]:
        case.images[0].write_text("not an image")
    with pytest.raises(UserError, match=r"c1\.png.*\n.*c2\.png"):
        create_dataset(Split(train=cases))
