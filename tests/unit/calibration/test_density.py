from dataclasses import replace

import numpy as np
import pytest
import torch
from monai.inferers import SimpleInferer
from monai.networks.nets import DynUNet, SegResNet

from evseg.calibration import Calibration, ReviewThreshold
from evseg.calibration.density import FeatureDensity, NoveltyNetwork
from evseg.calibration.density_fit import fit_feature_density
from evseg.calibration.descriptors import compute_weighted_median
from evseg.dirichlet import DiscountedOpinion
from evseg.inferers import FlipSlidingWindowInferer
from evseg.networks import ConvNet, EvidentialHead, ResNetUNet, SoftmaxHead
from evseg.networks.features import find_encoder_stages


def create_unet(dims):
    torch.manual_seed(0)
    return DynUNet(dims, 1, 2, [3] * 3, [1, 2, 2], [2, 2], filters=[8, 8, 8], norm_name="batch").eval()


def fit_density(network, shape, **options):
    """The in-distribution images are white noise."""
    images = list(torch.randn(8, 1, 1, *shape))
    return fit_feature_density(
        network, SimpleInferer(), training_images=images[:5], held_out_images=images[5:], patch=shape, **options
    )


def test_discount_multiplies_the_evidence():
    torch.manual_seed(0)
    logits = torch.randn(2, 3, 5)
    log_odds = 3 * torch.randn(2, 1, 5)
    discounted = DiscountedOpinion(EvidentialHead()(logits), log_odds)
    expected = EvidentialHead()(logits + (1 - log_odds.sigmoid()).log())
    for name in ("probability", "confidence", "uncertainty", "error_probability", "prediction"):
        torch.testing.assert_close(getattr(discounted, name), getattr(expected, name), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("head", "maximum"), [(EvidentialHead(), 1.0), (SoftmaxHead(), 0.5)])
def test_novelty_overrides_extreme_evidence_and_keeps_the_prediction(head, maximum):
    opinion = DiscountedOpinion(head(torch.tensor([[-80.0, 80.0]])), torch.tensor([[30.0]]))
    assert opinion.uncertainty.item() == pytest.approx(maximum)
    assert opinion.prediction.item() == 1


def test_novel_pixels_join_the_review_region_without_shrinking_it():
    logits = torch.tensor([[[0.1, 5.0, 5.0, 5.0], [0.0, -5.0, -5.0, -5.0], [-30.0, -30.0, 30.0, 30.0]]])
    calibration = Calibration(review=ReviewThreshold("relative_doubt", 3.0, 0.8, 10, 0.1), novelty_channel=2)
    head = EvidentialHead(classes=2)
    masks = [calibration.review.compute_mask(calibration(head, values)) for values in (logits[:, :2], logits)]
    assert [mask.flatten().tolist() for mask in masks] == [[True, False, False, False], [True, False, True, True]]


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        (ResNetUNet(in_channels=1, out_channels=2, widths=[4] * 4), {"encoder.act": 2, "encoder.layer1": 4}),
        (SegResNet(2, in_channels=1), {"down_layers.0": 1, "down_layers.1": 2}),
    ],
)
def test_encoder_stages_are_the_last_modules_at_each_resolution(network, expected):
    stages = list(find_encoder_stages(network.eval(), torch.zeros(1, 1, 64, 64)).items())
    assert {name: stride[0] for name, stride in stages[:2]} == expected


def test_weighted_median_ignores_cells_without_contrast():
    values = torch.tensor([[[9.0, 9.0, 9.0, 9.0, 1.0, 3.0, 2.0]]])
    assert compute_weighted_median(values, (values < 9) + 1e-6).item() == 2


@pytest.mark.parametrize("shape", [(64, 64), (32, 32, 24)])
@torch.no_grad()
def test_foreign_region_is_novel_and_the_logits_are_unchanged(shape):
    network = create_unet(len(shape))
    density = FeatureDensity.from_dict(fit_density(network, shape).to_dict())
    image = torch.randn(1, 1, *shape)
    image[:, :, :12] = 0.0
    output = NoveltyNetwork(network, density)(image)
    torch.testing.assert_close(output[:, :2], network(image))
    is_novel = (output[0, 2] > 0).numpy()
    assert np.mean(is_novel[:8]) > 0.95
    assert np.mean(is_novel[18:]) < 0.1


@torch.no_grad()
def test_glass_beside_tissue_is_not_novel():
    network = create_unet(2)
    density = fit_density(network, (64, 64))
    image = torch.randn(1, 1, 64, 64)
    image[:, :, :24] = 3.0
    outputs = [NoveltyNetwork(network, replace(density, glass_levels=levels))(image) for levels in ([], [2.5])]
    assert [(output[0, 2, :20] > 0).float().mean() for output in outputs] == [1, 0]


@torch.no_grad()
def test_each_zoom_of_the_flips_uses_its_own_detectors():
    network = create_unet(2)
    inferer = FlipSlidingWindowInferer(flips=True, zooms=[0.5, 2.0], precision="float32")
    image = torch.randn(1, 1, 64, 64)
    densities = [fit_density(network, (64, 64), zooms=zooms) for zooms in ([0.5, 2.0], [])]
    matched, unmatched = (inferer(image, NoveltyNetwork(network, density))[:, 2] for density in densities)
    assert (matched > 0).float().mean() < 0.05
    assert unmatched.mean() > matched.mean() + 1


@torch.no_grad()
def test_classifier_has_one_novelty_per_image():
    torch.manual_seed(0)
    network = ConvNet(in_channels=1, out_channels=3, widths=[8, 8]).eval()
    training, held_out, inliers = torch.randn(3, 200, 1, 12, 12)
    density = fit_feature_density(
        network, SimpleInferer(), training_images=[training], held_out_images=[held_out], patch=(12, 12)
    )
    log_odds = NoveltyNetwork(network, density)(torch.cat([torch.zeros(1, 1, 12, 12), inliers]))[:, 3]
    assert log_odds[0] > 5
    assert (log_odds[1:] > 0).float().mean() < 0.3


@torch.no_grad()
def test_spectrum_detects_a_loss_of_color_at_equal_brightness():
    torch.manual_seed(0)
    network = DynUNet(2, 3, 2, [3] * 3, [1, 2, 2], [2, 2], filters=[8, 8, 8], norm_name="batch").eval()
    *images, image = torch.randn(9, 1, 3, 96, 96)
    density = fit_feature_density(
        network, SimpleInferer(), training_images=images[:5], held_out_images=images[5:], patch=(96, 96)
    )
    detectors = [detector for detector in density.detectors[1.0] if detector.kind == "spectrum"]
    image[:, :, :20] = image[:, :, :20].mean(1)  # a larger region would shift the median of the image
    is_novel = NoveltyNetwork(network, replace(density, detectors={1.0: detectors}))(image)[0, 2] > 0
    assert is_novel[:12].all()
    assert is_novel[48:].float().mean() < 0.05


@torch.no_grad()
def test_statistic_that_is_constant_in_thin_volumes_does_not_make_thicker_ones_novel():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv3d(1, 4, (3, 3, 1), padding=(1, 1, 0)), torch.nn.Conv3d(4, 2, 1))
    density = fit_density(network, (48, 48, 2))
    assert "texture" not in [detector.kind for detector in density.detectors[1.0]]
    assert (NoveltyNetwork(network, density)(torch.randn(1, 1, 48, 48, 10))[:, 2] > 0).float().mean() < 0.1
