import math

import pytest
import torch
from torch.nn.functional import one_hot

from evseg.losses import CoreLoss, EvidentialLoss
from evseg.networks import EvidentialHead
from evseg.utils.errors import UserError

CLASS_LOSS = EvidentialLoss(head=EvidentialHead(classes=2, max_extra_channels=2))
CORES = torch.tensor([[[1, 2, 0, 2]]])


def create_logits(channel_count=3):
    """The class probabilities are 1/2 and the core probability is 3/4."""
    logits = torch.zeros(1, channel_count, 4)
    logits[:, 2] = math.log(3)
    return logits


@pytest.mark.parametrize("channel_count", [3, 4])
def test_core_term_weights_boundaries_and_excludes_ignored_pixels(channel_count):
    label = torch.tensor([[[1, 1, 0, -1]]])
    loss = CoreLoss(classes=CLASS_LOSS, weight=2.0, seam_weight=5.0)
    core_term = -(math.log(3 / 4) + 5 * math.log(1 / 4) + math.log(1 / 4)) / 4
    assert loss(create_logits(channel_count), label, CORES).item() == pytest.approx(math.log(2) + 2 * core_term)


def test_last_channel_is_the_core_logit_if_classes_is_not_set():
    class_loss = EvidentialLoss(head=EvidentialHead())
    label = torch.zeros(1, 1, 4)
    total = CoreLoss(classes=class_loss)(create_logits(), label, torch.ones(1, 1, 4))
    assert (total - class_loss(create_logits(), label)).item() == pytest.approx(-math.log(3 / 4))


def test_one_hot_label_gives_the_same_loss():
    label = torch.tensor([[1, 1, 0, 0]])
    loss = CoreLoss(classes=CLASS_LOSS)
    logits = torch.randn(1, 3, 4)
    assert loss(logits, one_hot(label, 2).mT, cores=CORES) == loss(logits, label, cores=CORES)


def test_missing_core_target_or_core_logit_is_rejected():
    loss = CoreLoss(classes=CLASS_LOSS)
    label = torch.zeros(1, 1, 4)
    with pytest.raises(UserError, match="batch key 'cores'"):
        loss(create_logits(), label)
    with pytest.raises(UserError, match="requires a core logit"):
        loss(torch.zeros(1, 2, 4), label, CORES)
