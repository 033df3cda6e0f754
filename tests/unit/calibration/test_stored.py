import json
from dataclasses import replace

import pytest
import torch

from evseg.calibration.conformal import ReviewThreshold
from evseg.calibration.ood import OODDetector
from evseg.calibration.scaling import LogitScaling
from evseg.calibration.stored import Calibration, parse_calibrations, serialize_calibrations
from evseg.networks import EvidentialHead, SoftmaxHead

CALIBRATION = Calibration(
    scaling=LogitScaling(0.5, 1.0),
    threshold=0.3,
    review=ReviewThreshold("doubt", 0.1, 0.8, cases=9, mean_doubt=0.05),
    inferer={"flips": True, "zooms": [0.75, 1.25]},
    novelty_channel=2,
)


def test_json_round_trip_stores_shared_fields_once():
    default = replace(CALIBRATION, familiarity=OODDetector.fit(torch.eye(4).tolist()))
    variant = replace(default, scaling=LogitScaling(2.0), review=None, inferer={"flips": False, "zooms": [1.0]})
    stored = json.loads(json.dumps(serialize_calibrations([default, variant])))
    assert stored["scaling"] == {"scale": 0.5, "shift": 1.0}
    assert "familiarity" not in stored["variants"][0]
    assert parse_calibrations(stored) == [default, variant]


def test_removing_the_guarantee_keeps_the_threshold():
    review = CALIBRATION.without_guarantee().review
    assert (review.cases, review.threshold) == (0, 0.1)
    assert Calibration().without_guarantee().review is None


def test_novelty_channel_discounts_the_scaled_opinion():
    head = EvidentialHead()
    logits = torch.tensor([[8.0, 0.0, -30.0], [8.0, 0.0, 30.0]])
    scaled_uncertainty = head(0.5 * logits[:, :2] + 1).uncertainty
    torch.testing.assert_close(CALIBRATION(head, logits[:, :2]).uncertainty, scaled_uncertainty)
    familiar_uncertainty, novel_uncertainty = CALIBRATION(head, logits).uncertainty
    torch.testing.assert_close(familiar_uncertainty, scaled_uncertainty[0])
    assert novel_uncertainty > 0.9


@pytest.mark.parametrize("head", [EvidentialHead(activation="margin"), SoftmaxHead()])
def test_classifier_confidence_is_discounted_only_by_strong_novelty(head):
    calibration = Calibration(novelty_channel=2)
    logits = torch.tensor([[1.0, -1.0, 2.0], [1.0, -1.0, 30.0]])
    images, pixels = calibration(head, logits), calibration(head, logits[..., None])
    torch.testing.assert_close(images.uncertainty, pixels.uncertainty[..., 0])
    assert images.confidence.flatten().tolist() == pytest.approx([0.8808, 0.5], abs=1e-3)
    assert pixels.confidence[0] < 0.8
    torch.testing.assert_close(images.select_case(0).probability, images.probability[:1])
