import pytest
import torch
from torch.nn.functional import one_hot

from evseg.control import LogitSample
from evseg.losses import EvidentialLoss
from evseg.networks import EvidentialHead
from evseg.utils.errors import UserError


@pytest.mark.parametrize("spatial_shape", [(), (8, 6)])
@pytest.mark.parametrize("channel_count", [3, 4])
def test_subsample_keeps_logits_and_labels_aligned_for_every_label_format(spatial_shape, channel_count):
    torch.manual_seed(0)
    label = torch.randint(3, (5, *spatial_shape))
    logits = one_hot(label, channel_count).movedim(-1, 1).float()
    for variant in (label, label[:, None].float(), logits[:, :3]):
        sample = LogitSample.subsample(logits, variant, 40, offset=3)
        assert sample.label.numel() == (35 if spatial_shape else 5)
        torch.testing.assert_close(sample.label, sample.logits.argmax(1, keepdim=True))


def test_drop_ignored_removes_ignored_pixels_and_rejects_invalid_labels():
    sample = LogitSample(torch.arange(9.0).view(1, 3, 3), torch.tensor([[[1, 255, 0]]]))
    head = EvidentialHead(classes=2)
    logits, label = sample.drop_ignored(EvidentialLoss(head=head, ignore_label=255))
    assert logits.tolist() == [[[0, 2], [3, 5]]]
    assert label.tolist() == [[[1, 0]]]
    with pytest.raises(UserError, match="set ignore_label=255"):
        sample.drop_ignored(EvidentialLoss(head=head))
