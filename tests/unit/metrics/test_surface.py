import math

import numpy as np
import pytest
import torch
from monai.metrics import compute_hausdorff_distance, compute_surface_dice
from scipy import ndimage
from scipy.spatial.distance import cdist
from torch.nn.functional import one_hot

from evseg.metrics import MetricInput, SurfaceScores
from evseg.networks import SoftmaxHead


def encode_one_hot(mask, class_count=3):
    return one_hot(torch.as_tensor(mask), class_count).movedim(-1, 0)[None].float()


def score_case(prediction, label, spacing=None, class_count=3, **options):
    metric = SurfaceScores(**options)
    opinion = SoftmaxHead()(encode_one_hot(prediction, class_count))
    metric.update(MetricInput(opinion, torch.as_tensor(label)[None, None], spacing=spacing))
    return metric.rows[0]


def generate_mask(seed, shape):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2)
    return np.pad(np.digitize(noise, np.quantile(noise, [0.6, 0.85])), (0, 5))


def list_boundary_points(mask):
    padded = np.pad(mask, 1)
    neighbors = [np.roll(padded, shift, axis) for axis in range(mask.ndim) for shift in (-1, 1)]
    return np.argwhere(padded & ~np.all(neighbors, 0))


@pytest.mark.parametrize(("shape", "spacing"), [((30, 41), (0.5, 0.8)), ((14, 12, 9), (0.7, 0.7, 2.5))])
def test_scores_equal_monai_and_exhaustive_search(shape, spacing):
    prediction, label = generate_mask(0, shape), generate_mask(1, shape)
    row = score_case(prediction, label, spacing, class_keys=[0, 2, 4], tolerance=1.5)
    masks = (encode_one_hot(prediction), encode_one_hot(label))
    monai_hd95 = compute_hausdorff_distance(*masks, percentile=95, spacing=spacing)[0]
    monai_surface_dice = compute_surface_dice(*masks, [1.5, 1.5], spacing=spacing)[0]
    assert [row["hd95_2"], row["hd95_4"]] == pytest.approx(monai_hd95.tolist())
    assert [row["surface_dice_2"], row["surface_dice_4"]] == pytest.approx(monai_surface_dice.tolist())
    assert (row["hd95"], row["distance_unit"]) == (pytest.approx(float(monai_hd95.mean())), "mm")

    distances = cdist(*(list_boundary_points(mask == 1) * spacing for mask in (prediction, label)))
    assert row["hd95_2"] == pytest.approx(max(np.percentile(distances.min(axis), 95) for axis in (0, 1)))


@pytest.mark.parametrize("spacing", [None, (0.00062, 0.00062), (0.3, 0.3)])
def test_default_tolerance_is_two_pixels(spacing):
    label = np.zeros((40, 40), int)
    label[10:30, 10:30] = 1
    rows = [score_case(np.roll(label, shift, 0), label, spacing, class_count=2) for shift in (2, 3)]
    assert rows[0]["surface_dice"] == 1 > rows[1]["surface_dice"]
    assert rows[1]["hd95"] == pytest.approx(3 * (spacing or [1])[0])
    assert list(rows[0]) == ["case", "hd95", "surface_dice", "distance_unit"]


def test_class_in_one_mask_gets_worst_scores_and_class_in_neither_is_excluded():
    empty = np.zeros((3, 8), int)
    mask = np.eye(3, 8, dtype=int)
    for pair in ((empty, mask), (mask, empty)):
        row = score_case(*pair, spacing=(2.0, 1.0))
        assert (row["hd95"], row["surface_dice"]) == (math.hypot(6, 8), 0)
        assert (row["hd95_2"], row["surface_dice_2"]) == (None, None)
    assert score_case(empty, empty)["hd95"] is None


def test_prediction_at_ignored_pixels_has_no_effect():
    label = np.zeros((20, 20), int)
    label[2:8, 2:8] = 1
    prediction = label.copy()
    prediction[12:] = 1
    label[12:] = -1
    row = score_case(prediction, label)
    assert (row["hd95"], row["surface_dice"], row["distance_unit"]) == (0, 1, "pixels")
