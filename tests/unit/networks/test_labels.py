import pytest
import torch
from monai.data import MetaTensor
from torch.nn.functional import one_hot

from evseg.networks.labels import check_label_range, compute_label_range, convert_label
from evseg.utils.errors import UserError


@pytest.mark.parametrize("spatial_shape", [(), (3, 3), (2, 3, 4)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float32])
def test_every_label_format_converts_to_the_same_indices(spatial_shape, dtype):
    torch.manual_seed(0)
    indices = torch.randint(3, (3, *spatial_shape))
    for label in (indices, indices[:, None], one_hot(indices, 3).movedim(-1, 1)):
        converted = convert_label(MetaTensor(label.to(dtype)), (3, 3, *spatial_shape), 3)
        assert type(converted) is torch.Tensor
        torch.testing.assert_close(converted, indices[:, None])


@pytest.mark.parametrize("label_shape", [(2, 2, 4, 6), (2, 1, 6, 4), (1, 1, 4, 6), (2, 24)])
def test_mismatched_label_shape_is_rejected(label_shape):
    with pytest.raises(UserError, match=r"does not match logits of shape \(2, 3, 4, 6\)"):
        convert_label(torch.zeros(label_shape), (2, 3, 4, 6), 3)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([2], "contains 2, .* from 0 to 1 nor ignore_index=-1"),
        ([-7], "set ignore_index=-7"),
        ([0.5], "non-integer"),
        ([torch.nan], "non-integer"),
        ([1, 1], "not one-hot"),
        ([0, 0], "not one-hot"),
        ([0, 2], "not one-hot"),
        ([0.3, 0.7], "not one-hot"),
    ],
)
def test_invalid_label_values_are_rejected(values, message):
    indices = convert_label(torch.tensor([values]), (1, 2), 2)
    with pytest.raises(UserError, match=message):
        check_label_range(compute_label_range(indices), 2, "ignore_index", -1)
