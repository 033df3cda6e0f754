import pytest
import torch
from monai.data import MetaTensor, decollate_batch, list_data_collate

from evseg.dirichlet import Dirichlet
from evseg.networks import EvidentialHead, SoftmaxHead
from evseg.utils.errors import UserError


@pytest.mark.parametrize("activation", ["exp", "softplus", "relu"])
def test_head_reads_only_the_class_channels_in_float32(activation):
    logits = torch.randn(2, 3, 4, 5).bfloat16()
    opinion = EvidentialHead(activation=activation, classes=2)(logits)
    torch.testing.assert_close(opinion.alpha, Dirichlet(logits[:, :2].float(), activation).alpha)


def test_unknown_activation_is_rejected():
    with pytest.raises(UserError, match="activation must be one of"):
        EvidentialHead(activation="tanh")


@pytest.mark.parametrize("shape", [(2, 16, 16), (2, 8, 8, 8), (2,), (4, 1, 8, 8)])
def test_channel_axis_that_does_not_match_classes_is_rejected(shape):
    with pytest.raises(UserError, match=r"classes=2.*logits\[None\]"):
        EvidentialHead(classes=2)(torch.zeros(shape))


def test_max_extra_channels_permits_more_auxiliary_outputs():
    assert EvidentialHead(classes=2, max_extra_channels=3)(torch.zeros(1, 5, 4)).probability.shape == (1, 2, 4)


def test_single_channel_is_rejected():
    with pytest.raises(UserError, match="at least 2 classes"):
        SoftmaxHead()(torch.zeros(4, 1, 8, 8))


@pytest.mark.parametrize("spatial_shape", [(6, 7), (5, 6, 7)])
def test_decollated_meta_tensor_is_rejected_until_it_has_a_batch_axis(spatial_shape):
    cases = [MetaTensor(torch.randn(3, *spatial_shape)) for _ in range(2)]
    batch = list_data_collate(cases)
    case = decollate_batch(batch)[0]
    head = SoftmaxHead()
    with pytest.raises(UserError, match="no batch axis"):
        head(case)
    expected = batch.as_tensor().softmax(1)
    torch.testing.assert_close(head(batch).probability, expected)
    torch.testing.assert_close(head(torch.stack(cases)).probability, expected)
    torch.testing.assert_close(head(case[None]).probability, expected[:1])
    assert type(head(batch).probability) is torch.Tensor
