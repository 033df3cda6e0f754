import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, KeepLargestConnectedComponentd

from evseg import logit_stream
from evseg.calibration.conformal import ReviewThreshold
from evseg.calibration.ood import OODDetector, extract_features
from evseg.calibration.scaling import LogitScaling
from evseg.calibration.stored import Calibration
from evseg.io.scan import Scan
from evseg.networks.heads import EvidentialHead, SoftmaxHead
from evseg.plan import Plan
from evseg.transforms.instances import SeparateInstances
from evseg.transforms.postprocessing import EvidentialActivationsd, Maps, Postprocessor, SeparateInstancesd
from evseg.utils.errors import UserError


def create_plan(class_values=(0, 1), spatial_dims=2):
    class_names = [str(value) for value in class_values]
    return Plan(
        channels=1, class_names=class_names, class_values=class_values, mean=[0], std=[1], patch=[8] * spatial_dims
    )


def create_logits(*masks):
    """Return confident logits for the background, and for each mask as a further channel."""
    return torch.tensor(np.stack([~masks[0], *masks])) * 20.0 - 10


@pytest.fixture
def logits():
    return 3 * torch.randn(3, 6, 7, generator=torch.Generator().manual_seed(0))


def test_default_head_is_exponential_evidence_over_the_channel_axis(logits):
    data = EvidentialActivationsd(keys="pred")({"pred": logits})
    alpha = logits.exp() + 1
    np.testing.assert_array_equal(data["pred"], logits.argmax(0, keepdim=True))
    torch.testing.assert_close(data["uncertainty"], 3 / alpha.sum(0, keepdim=True))
    torch.testing.assert_close(data["confidence"], (alpha / alpha.sum(0)).amax(0, keepdim=True))
    assert data["review"].all()


def test_calibration_scales_logits_and_thresholds_the_review_region(logits):
    calibration = Calibration(LogitScaling(0.5, 0.0), review=ReviewThreshold("uncertainty", 0.3, 0.8, 12, 0.1))
    data = EvidentialActivationsd(keys="pred", head=SoftmaxHead(), calibration=calibration)({"pred": logits})
    expected = 1 - (0.5 * logits).softmax(0).amax(0, keepdim=True)
    torch.testing.assert_close(data["uncertainty"], expected)
    assert torch.equal(data["review"], expected >= 0.3)


def test_chunk_size_does_not_change_the_maps(logits, monkeypatch):
    postprocessor = Postprocessor(calibration=Calibration(review=ReviewThreshold("relative_doubt", 1.0, 0.8, 12, 0.1)))
    expected = postprocessor.compute_maps(logits[None])
    monkeypatch.setattr(logit_stream, "_MAX_BLOCK_LOGITS", 15)
    actual = postprocessor.compute_maps(logits[None])
    for name, layer in expected.get_layers().items():
        np.testing.assert_allclose(actual.get_layers()[name], layer, atol=1e-6)
    assert actual.predicted_dice == pytest.approx(expected.predicted_dice)


def test_tile_uses_the_stored_mean_error_probability(logits):
    postprocessor = Postprocessor(calibration=Calibration(review=ReviewThreshold("relative_doubt", 1.0, 0.8, 12, 1e-9)))
    assert postprocessor.compute_maps(logits[None], tile=True).review.all()
    assert not postprocessor.compute_maps(logits[None]).review.all()


def test_maps_are_resampled_to_the_shape_and_axes_of_the_scan():
    # The file's axes are posterior, right, superior.
    affine = np.array([[0.0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    is_anterior = np.indices((3, 2, 2))[1] == 1
    data = {"pred": create_logits(is_anterior), "image_scan": Scan(np.zeros((1, 4, 6, 8)), affine)}
    output = EvidentialActivationsd(keys="pred", plan=create_plan(spatial_dims=3))(data)
    np.testing.assert_array_equal(output["pred"][0], np.indices((4, 6, 8))[0] < 2)
    assert output["uncertainty"].shape == (1, 4, 6, 8)
    assert output["pixel_area"] == 12 / 192


def test_later_transform_changes_the_mask_and_keeps_its_dtype():
    mask = np.zeros((8, 8), bool)
    mask[:3, :3] = True
    expected = mask * np.uint16(300)
    mask[7, 7] = True
    activations = EvidentialActivationsd(keys="pred", plan=create_plan((0, 300)))
    data = Compose([activations, KeepLargestConnectedComponentd(keys="pred")])({"pred": create_logits(mask)})
    np.testing.assert_array_equal(Maps.from_data(data).seg, expected, strict=True)


def test_metadata_of_the_logits_is_kept(logits):
    affine = torch.diag(torch.tensor([2.0, 3, 1, 1], dtype=torch.float64))
    data = EvidentialActivationsd(keys="pred")({"pred": MetaTensor(logits, affine)})
    assert torch.equal(data["pred"].affine, affine)
    assert torch.equal(data["uncertainty"].affine, affine)


def test_blank_image_is_out_of_distribution(logits):
    images = torch.randn(10, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    calibration = Calibration(familiarity=OODDetector.fit([extract_features(image) for image in images]))
    activations = EvidentialActivationsd(keys="pred", calibration=calibration)
    assert not Maps.from_data(activations({"pred": logits, "image": images[0]})).unfamiliar
    assert Maps.from_data(activations({"pred": logits, "image": torch.zeros(1, 16, 16)})).unfamiliar


def test_cores_separate_touching_instances():
    foreground = np.ones((6, 12), bool)
    cores = np.zeros_like(foreground)
    cores[2:4, 1:4] = cores[2:4, 8:11] = True
    transform = Compose(
        [
            EvidentialActivationsd(keys="pred", head=EvidentialHead(classes=2)),
            SeparateInstancesd(keys="pred", separate=SeparateInstances(min_core_area=4)),
        ]
    )
    instances = Maps.from_data(transform({"pred": create_logits(foreground, cores)})).instances
    assert (instances[:, :5] == 1).all()
    assert (instances[:, 7:] == 2).all()


def test_instance_separation_requires_activations_and_a_core_logit(logits):
    separate = SeparateInstancesd(keys="pred")
    with pytest.raises(UserError, match="Apply EvidentialActivationsd"):
        separate({"pred": logits})
    with pytest.raises(UserError, match="requires a core logit"):
        separate(EvidentialActivationsd(keys="pred", head=EvidentialHead(classes=3))({"pred": logits}))


def test_invalid_inputs_are_rejected(logits):
    with pytest.raises(UserError, match=r"has shape \(1, 3, 6, 7\)"):
        EvidentialActivationsd(keys="pred", plan=create_plan())({"pred": logits[None]})
    with pytest.raises(UserError, match="reads 3 class logits"):
        EvidentialActivationsd(keys="pred", head=EvidentialHead(), plan=create_plan())({"pred": logits})
    with pytest.raises(UserError, match="exactly one key"):
        EvidentialActivationsd(keys=["a", "b"])
