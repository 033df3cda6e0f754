from collections import Counter

import numpy as np
import pytest
from helpers import write_image, write_image_dataset

from evseg.data import (
    CachedCaseDataset,
    compute_case_statistics,
    create_plan,
    decode_cache,
    find_labeled_cases,
    resolve_mask_encoding,
    split_cases,
)
from evseg.data import cases as case_module
from evseg.transforms import Preprocessd


@pytest.fixture
def decode_counts(monkeypatch):
    counts = Counter()
    read_scan, read_mask = case_module.read_scan, case_module.read_mask
    monkeypatch.setattr(case_module, "read_scan", lambda paths, *args: counts.update(paths) or read_scan(paths, *args))
    monkeypatch.setattr(case_module, "read_mask", lambda path, *args: counts.update([path]) or read_mask(path, *args))
    decode_cache.decode_cache.clear()
    return counts


def load_dataset(directory):
    cases = find_labeled_cases(directory)
    split = split_cases(cases)
    plan = create_plan(statistics=compute_case_statistics(cases), split=split, dataset_dir=directory)
    encoding = resolve_mask_encoding(split=split, plan=plan, dataset_dir=directory)
    CachedCaseDataset(split=split, preprocessing=Preprocessd("image", plan), plan=plan, mask_encoding=encoding)


def test_each_file_is_decoded_once_and_then_released(decode_counts, tmp_path):
    load_dataset(write_image_dataset(tmp_path, case_count=6))
    assert list(decode_counts.values()) == [1] * 12
    assert not decode_cache.decode_cache._scans


def test_files_past_the_limit_are_decoded_again(decode_counts, tmp_path, monkeypatch):
    monkeypatch.setattr(decode_cache, "_MAX_BYTES", 4000)
    load_dataset(write_image_dataset(tmp_path, case_count=6))
    assert min(decode_counts.values()) == 1 < max(decode_counts.values())


def test_modified_file_is_decoded_again(tmp_path):
    case = find_labeled_cases(write_image_dataset(tmp_path))[0]
    case_module.read_case_scan(case)
    write_image(case.images[0], np.zeros((3, 4), np.uint8))
    assert case_module.read_case_scan(case).shape == (3, 4)
