import pytest
import torch
from torch.nn.functional import one_hot

from evseg.metrics import CalibrationError, ClassAccuracy, ErrorRanking, Foreground, MetricInput, Overlap, ProperScores
from evseg.networks import EvidentialHead, SoftmaxHead
from evseg.utils.errors import UserError


def compute_all_metrics(logits, label, **options):
    inputs = MetricInput(EvidentialHead()(logits), label, **options)
    values = {}
    for metric in (Overlap(), ProperScores(), CalibrationError(), ErrorRanking(), ClassAccuracy()):
        metric.update(inputs)
        values |= metric.compute()
    foreground = Foreground([ProperScores()])
    foreground.update(inputs)
    return values | foreground.compute()


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return torch.randn(2, 3, 6, 5), torch.randint(3, (2, 6, 5))


def test_one_hot_label_gives_the_same_metrics_as_class_indices(batch):
    logits, label = batch
    one_hot_label = one_hot(label, 3).movedim(-1, 1).float()
    assert compute_all_metrics(logits, one_hot_label) == compute_all_metrics(logits, label)
    assert compute_all_metrics(9 * one_hot_label, one_hot_label)["iou"] == 1


@pytest.mark.parametrize(("ignore_index", "dtype"), [(255, torch.uint8), (-1, torch.int64), (-100, torch.float32)])
def test_ignored_pixels_are_excluded_from_every_metric(batch, ignore_index, dtype):
    logits, label = batch
    label[:, 4:] = ignore_index
    expected = compute_all_metrics(logits[:, :, :4], label[:, :4])
    assert compute_all_metrics(logits, label.to(dtype), ignore_index=ignore_index) == pytest.approx(expected)


def test_fully_ignored_batch_gives_undefined_metrics(batch):
    logits, label = batch
    values = compute_all_metrics(logits, torch.full_like(label, 255), ignore_index=255)
    assert {key for key, value in values.items() if value is not None} == {"cases"}


@pytest.mark.parametrize(("value", "ignore_index"), [(255, -1), (3, -1), (-1, 255), (7, 255)])
def test_out_of_range_label_is_rejected(batch, value, ignore_index):
    logits, label = batch
    label[0, 0, :2] = torch.tensor([value, ignore_index])
    with pytest.raises(UserError, match=f"label contains {value},.*ignore_index={ignore_index}"):
        compute_all_metrics(logits, label, ignore_index=ignore_index)


def test_nan_logits_are_rejected():
    with pytest.raises(UserError, match="not finite"):
        MetricInput(SoftmaxHead()(torch.full((2, 2), torch.nan)), torch.zeros(2, 1))


def test_foreground_metrics_exclude_true_negatives():
    logits = 9.0 * one_hot(torch.tensor([[1, 1, 0, 0, 0, 0]]), 2).mT
    values = compute_all_metrics(logits, torch.tensor([[1, 0, 1, 0, 0, 0]]))
    assert values["foreground_accuracy"] == pytest.approx(1 / 3)
