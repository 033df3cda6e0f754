"""Writes a generated dataset and derives its plan."""

import json

import numpy as np
import tifffile
from helpers import write_volume

from evseg.data import compute_case_statistics, create_plan, find_labeled_cases
from evseg.data.split import Split

CASE_COUNT = 8


def plan_dataset(directory, generate_case, description=None, case_count=CASE_COUNT, spacing=(1, 1, 1), **options):
    """``generate_case(index, rng)`` returns an image with trailing channels, and a mask."""
    rng = np.random.default_rng(0)
    for index in range(case_count):
        image, mask = generate_case(index, rng)
        for name, array in (("images", image), ("labels", mask.astype(np.uint8))):
            (directory / name).mkdir(parents=True, exist_ok=True)
            if mask.ndim == 3:
                write_volume(directory / name / f"{index}.nii", array, np.diag([*spacing, 1]))
            else:
                tifffile.imwrite(directory / name / f"{index}.tif", array)
    if description:
        (directory / "dataset.json").write_text(json.dumps(description))
    cases = find_labeled_cases(directory)
    return create_plan(compute_case_statistics(cases), split=Split(train=cases), dataset_dir=directory, **options)
