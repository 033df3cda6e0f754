import numpy as np
import pytest
from scipy import ndimage

from evseg.curation import suspicion
from evseg.curation.suspicion import compare_mask
from evseg.utils.labels import IGNORE_INDEX

CLASS_NAMES = ["background", "gland", "vessel"]


@pytest.fixture(params=[2, 3], ids=["2d", "3d"])
def prediction(request):
    """Five glands of 8 x 8 pixels, and a vessel."""
    classes = np.zeros((64, 64), np.int32)
    for row, column in ((2, 2), (5, 21), (20, 43), (27, 9), (50, 30)):
        classes[row : row + 8, column : column + 8] = 1
    classes[44:56, 50:60] = 2
    return classes if request.param == 2 else np.stack([classes] * 3, -1)


def compare(label, prediction, confidence=0.95):
    return compare_mask(label, prediction, np.full(label.shape, confidence, np.float32), 0.9, CLASS_NAMES)


def test_equal_masks_are_not_suspicious(prediction):
    for classes in (prediction, np.zeros_like(prediction), np.ones_like(prediction)):
        comparison = compare(classes, classes)
        assert (comparison.finding, comparison.dice) == (None, 1)
        assert comparison.suspicion == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("max_pixels", [2**20, 1000])
def test_shifted_mask_is_misplaced(prediction, max_pixels, monkeypatch):
    monkeypatch.setattr(suspicion, "_MAX_CORRELATED_PIXELS", max_pixels)
    assert compare(np.roll(prediction, 4, 0), prediction).finding == "misplaced (gland)"


def test_missing_and_extra_objects_outrank_a_larger_boundary_error(prediction):
    incomplete = prediction.copy()
    incomplete[:12, :12] = 0
    missing, extra = compare(incomplete, prediction), compare(prediction, incomplete)
    assert (missing.finding, extra.finding) == ("missing object (gland)", "extra object (gland)")
    dilated = compare(ndimage.grey_dilation(prediction, 3), prediction)
    assert dilated.finding == "low overlap"
    assert dilated.dice < missing.dice
    assert dilated.suspicion < min(missing.suspicion, extra.suspicion) / 5


def test_missing_object_is_found_if_it_touches_another(prediction):
    merged = prediction.copy()
    merged[6:8, 10:21] = 1
    label = merged.copy()
    label[:12, :12] = 0
    assert compare(label, merged).finding == "missing object (gland)"


def test_uncertain_object_is_less_suspicious(prediction):
    label = prediction * (prediction != 2)
    assert compare(label, prediction, 0.55).suspicion < compare(label, prediction).suspicion / 2


def test_swapped_classes_are_suspicious(prediction):
    assert compare(np.array([0, 2, 1])[prediction], prediction).suspicion > 0.9


def test_ignored_pixels_do_not_count(prediction):
    label = prediction.copy()
    label[:, 24:] = IGNORE_INDEX
    comparison = compare(label, prediction)
    assert (comparison.finding, comparison.dice) == (None, 1)
