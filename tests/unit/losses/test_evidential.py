import pytest
import torch
from monai.data import MetaTensor
from monai.losses import DiceLoss
from torch.nn.functional import cross_entropy, one_hot

from evseg.losses import DigammaFit, EvidentialLoss, LogFit, MaskedKL, RedFit, SquaredErrorFit
from evseg.networks import EvidentialHead, SoftmaxHead, labels
from evseg.utils.errors import UserError


def generate_batch(*spatial_shape):
    torch.manual_seed(0)
    return 2 * torch.randn(4, 3, *spatial_shape), torch.randint(3, (4, 1, *spatial_shape))


def create_loss(activation="exp", **options):
    head = EvidentialHead(activation=activation)
    return EvidentialLoss(head=head, kl=MaskedKL(), kl_weight=0.5, dice_weight=1, **options)


def test_softmax_loss_equals_cross_entropy_plus_monai_dice():
    logits, label = generate_batch(6, 5)
    dice = DiceLoss(include_background=False, to_onehot_y=True, softmax=True, batch=True, smooth_nr=1, smooth_dr=1)
    expected = cross_entropy(logits, label[:, 0]) + dice(logits, label)
    torch.testing.assert_close(EvidentialLoss(head=SoftmaxHead(), dice_weight=1.0)(logits, label), expected)


@pytest.mark.parametrize(("options", "kl_weight"), [({}, 0.1), ({"kl_weight": 2.0}, 2.0)])
def test_kl_term_is_applied_without_a_controller(options, kl_weight):
    logits, label = generate_batch()
    opinion = EvidentialHead()(logits)
    target = one_hot(label[:, 0], 3).float()
    expected = LogFit()(opinion, target) + kl_weight * MaskedKL()(opinion, target, torch.ones(1, 3))
    loss = EvidentialLoss(head=EvidentialHead(), kl=MaskedKL(), **options)
    torch.testing.assert_close(loss(logits, label), expected.mean())


@pytest.mark.parametrize("spatial_shape", [(), (6, 5)])
def test_label_format_does_not_change_the_loss(spatial_shape):
    logits, label = generate_batch(*spatial_shape)
    expected = create_loss()(logits, label)
    for variant in (label[:, 0], label.float(), one_hot(label[:, 0], 3).movedim(-1, 1).float()):
        torch.testing.assert_close(create_loss()(MetaTensor(logits), MetaTensor(variant)), expected)


def test_decollated_input_is_rejected():
    logits, label = generate_batch(6, 5)
    with pytest.raises(UserError, match="batch axis"):
        create_loss()(logits[0], label[0])


def test_ignored_pixels_are_excluded_from_every_term():
    logits, label = generate_batch(6, 4)
    label[:, :, 3:] = 255
    loss = create_loss(ignore_label=255)
    torch.testing.assert_close(loss(logits, label), loss(logits[:, :, :3], label[:, :, :3]))
    assert loss(logits, torch.full_like(label, 255)) == 0


@pytest.mark.parametrize(("value", "dtype"), [(255, torch.uint8), (3, torch.float32), (-2, torch.int64)])
def test_out_of_range_label_is_rejected_in_any_batch(value, dtype):
    logits, label = generate_batch(6, 4)
    invalid_label = label.to(dtype, copy=True)
    invalid_label[1, 0, 2, 3] = value
    loss = create_loss()
    for _ in range(2):
        with pytest.raises(UserError, match=f"label contains {value},.*set ignore_label={value}"):
            loss(logits, invalid_label)
        assert loss(logits, label).isfinite()


def test_steps_after_the_first_do_not_read_device_values(monkeypatch):
    """Reading a value of a tensor on the meta device raises an error."""
    logits, label = generate_batch(6, 4)
    loss = create_loss()
    loss(logits, label)
    monkeypatch.setattr(labels, "_copy_to_host_async", lambda tensor: (tensor, lambda: False))
    assert loss.compute_loss(logits.to("meta"), label.float().to("meta"), 0.5, None).is_meta


def test_asynchronous_validation_returns_nan_and_then_raises(monkeypatch):
    logits, label = generate_batch(6, 4)
    loss = create_loss()
    loss(logits, label)
    is_copy_complete = False
    monkeypatch.setattr(labels, "_copy_to_host_async", lambda tensor: (tensor, lambda: is_copy_complete))
    assert loss(logits, torch.full_like(label, 9)).isnan()
    is_copy_complete = True
    with pytest.raises(UserError, match="label contains 9"):
        loss(logits, label)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")
def test_cuda_validation_does_not_synchronize():
    logits, label = (tensor.cuda() for tensor in generate_batch(6, 4))
    loss = create_loss()
    loss(logits, label)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss(logits, label)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with pytest.raises(UserError, match="label contains 9"):
        loss(logits, torch.full_like(label, 9))
        torch.cuda.synchronize()
        loss(logits, label)


def test_subsampled_kl_approximates_the_kl_of_all_pixels():
    logits, label = generate_batch(128, 128)
    expected = create_loss(kl_pixels=10**9)(logits, label)
    torch.testing.assert_close(create_loss()(logits, label), expected, rtol=0.01, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("activation", ["relu", "softplus", "exp", "margin"])
@pytest.mark.parametrize("magnitude", [12.0, 1e4])
def test_extreme_logits_give_the_float64_loss_under_autocast(dtype, activation, magnitude):
    logits = (magnitude * torch.tensor([[1, -1], [-1, 1], [1, 1], [-1, -1]])).to(dtype).requires_grad_()
    label = torch.zeros(4, 1)
    for fit in (LogFit(), DigammaFit(), SquaredErrorFit(), RedFit()):
        loss = create_loss(activation, fit=fit, recover_evidence=True)
        with torch.autocast("cpu", torch.bfloat16):
            value = loss(logits, label)
        assert value.isfinite()
        assert torch.autograd.grad(value, logits)[0].isfinite().all()
        torch.testing.assert_close(value, loss(logits.double(), label).float(), rtol=1e-4, atol=1e-4)


def test_default_activation_has_a_gradient_at_negative_logits():
    logits = torch.full((1, 2), -5.0, requires_grad=True)
    EvidentialLoss(head=EvidentialHead())(logits, torch.zeros(1, 1)).backward()
    assert logits.grad[0, 0] < -1e-3


def test_softmax_head_with_a_kl_term_is_rejected():
    with pytest.raises(UserError, match="no evidence"):
        EvidentialLoss(head=SoftmaxHead(), kl=MaskedKL())


@pytest.mark.parametrize(
    ("head", "kl"),
    [(SoftmaxHead(), None), (EvidentialHead(), MaskedKL()), (EvidentialHead(activation="margin"), MaskedKL())],
)
def test_class_counts_yield_balanced_probabilities(head, kl):
    """Class k is twice as frequent in group k as in the other group, so its balanced probability there is 2/3."""
    label = torch.tensor([0] * 200 + [1] * 1 + [0] * 100 + [1] * 2)[:, None]
    group_index = (torch.arange(len(label)) > 200).long()
    loss = EvidentialLoss(head=head, kl=kl, kl_weight=0.01, class_counts=[300, 3])
    logits = torch.zeros(2, 2, requires_grad=True)
    optimizer = torch.optim.Adam([logits], 0.1)
    for _ in range(300):
        optimizer.zero_grad()
        loss(logits[group_index], label).backward()
        optimizer.step()
    assert head(logits).probability.diag().tolist() == pytest.approx([2 / 3, 2 / 3], abs=0.08)
