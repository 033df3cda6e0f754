import pytest
import torch

from evseg.calibration.descriptors import remove_small_peaks


@pytest.mark.parametrize(("size", "is_kept"), [((2, 2), False), ((2, 8), False), ((3, 3), True)])
def test_peak_in_a_corner_needs_the_same_size_as_elsewhere(size, is_kept):
    scores = torch.zeros(1, 1, 8, 8)
    scores[..., : size[0], : size[1]] = 1
    assert torch.equal(remove_small_peaks(scores), scores * is_kept)
