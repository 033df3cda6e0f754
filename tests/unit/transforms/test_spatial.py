import pytest
import torch

from evseg.transforms.spatial import RandAffineElasticGrid, RandBatchAffine, RandCutout, sample_patch


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize("shape", [(16, 24), (16, 24, 12)])
def test_identity_grid_crops_at_the_given_center(shape, generator):
    image = torch.rand(2, *shape, generator=generator)
    patch = [size // 2 for size in shape]
    center = torch.tensor([[0.5] + [-0.5] * (len(shape) - 1)])
    sampler = RandAffineElasticGrid(degrees=0, zoom=1, stretch=1, elastic=0, flips=False)
    grid = sampler.sample_grids(torch.tensor([shape]), patch, lambda: center, generator, "cpu")
    expected = image[(slice(None), slice(patch[0], None), *(slice(size) for size in patch[1:]))]
    torch.testing.assert_close(sample_patch(image, grid, "nearest")[0], expected)


def test_planes_with_a_high_aspect_ratio_are_not_rotated(generator):
    matrices = RandAffineElasticGrid(zoom=1, stretch=1, flips=False).sample_matrices(20, (32, 32, 4), generator)
    torch.testing.assert_close(matrices[:, 2], torch.tensor([0.0, 0, 1]).expand(20, 3))
    torch.testing.assert_close(matrices.det(), torch.ones(20))
    assert matrices[:, 0, 1].std() > 0.5


def test_prob_is_the_rotated_fraction_of_the_batch(generator):
    images = torch.rand(4, 1, 8, 8, generator=generator)
    difference = RandBatchAffine(shift=0, degrees=30, prob=0.5)(images, generator) - images
    assert (difference.abs().amax((1, 2, 3)) > 1e-4).tolist() == [True, True, False, False]


def test_cutout_zeroes_one_square_per_image(generator):
    is_zero = RandCutout(size=0.25)(torch.ones(50, 3, 32, 32), generator) == 0
    rows = is_zero[:, 0].any(2)
    columns = is_zero[:, 0].any(1)
    assert torch.equal(is_zero, (rows[:, :, None] & columns[:, None])[:, None].expand_as(is_zero))
    assert 4 <= rows.sum(1).min() < rows.sum(1).max() == 8
