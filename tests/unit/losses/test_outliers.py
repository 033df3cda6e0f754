import math

import pytest
import torch

from evseg.losses import EvidentialLoss, OutlierLoss
from evseg.networks import EvidentialHead


@pytest.mark.parametrize("label_shape", [(2,), (2, 1)])
def test_outlier_term_is_the_negative_log_vacuity_of_ignored_samples(label_shape):
    logits = torch.tensor([[2.0, 0.0], [3.0, 3.0]])
    label = torch.tensor([0, -1]).view(label_shape)
    loss = OutlierLoss(classes=EvidentialLoss(head=EvidentialHead(activation="relu")), weight=0.5)
    assert loss(logits, label).item() == pytest.approx(-math.log(3 / 4) - 0.5 * math.log(2 / 8))
