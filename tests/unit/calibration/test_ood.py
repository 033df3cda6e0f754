import pytest
import torch

from evseg.calibration.ood import OODDetector, extract_features


@pytest.mark.parametrize("spatial_shape", [(32, 32), (2, 24, 24)])
def test_blank_smooth_and_channel_swapped_images_are_out_of_distribution(spatial_shape):
    torch.manual_seed(0)
    channel_means = torch.tensor([1.0, -1.0, 0.0]).view(3, *[1] * len(spatial_shape))
    image, *training_images = torch.randn(21, 3, *spatial_shape) + channel_means
    detector = OODDetector.fit([extract_features(training_image) for training_image in training_images])
    assert detector.compute_score(image) < 1
    smooth_image = image.flatten(1).sort().values.view_as(image)
    for ood_image in (torch.zeros_like(image), smooth_image, image[[1, 0, 2]]):
        assert detector.compute_score(ood_image) > 1
