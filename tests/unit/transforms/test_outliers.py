import torch

from evseg.transforms.outliers import scramble_images


def test_scrambling_preserves_the_value_range_but_not_the_structure():
    images = torch.zeros(32, 1, 16, 16)
    images[..., 8:] = 1
    scrambled = scramble_images(images + 2, torch.Generator().manual_seed(0)) - 2
    assert -1e-5 < scrambled.min() < scrambled.max() < 1 + 1e-5
    assert 0.35 < (scrambled - images).abs().mean() < 0.65
