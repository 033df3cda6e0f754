from functools import partial

import pytest
import torch

from evseg.dirichlet import Dirichlet, compute_region_probability
from evseg.logit_stream import LogitStream, crop_box
from evseg.metrics import MetricInput, RegionScores
from evseg.metrics.streaming import update_metrics
from evseg.networks import EvidentialHead

PLAN = {
    "channels": 1,
    "class_names": ["background", "a", "b"],
    "class_values": [0, 3, 7],
    "mean": [0],
    "std": [1],
    "patch": [8, 8],
    "regions": [{"name": "whole", "values": [3, 7]}, {"name": "7", "values": [7]}],
}


def test_region_probability_is_the_mean_of_the_merged_dirichlet():
    opinion = Dirichlet(torch.randn(5, 4, generator=torch.Generator().manual_seed(0)), "exp")
    merged = torch.distributions.Beta(opinion.alpha[:, [1, 3]].sum(1), opinion.alpha[:, [0, 2]].sum(1))
    torch.testing.assert_close(compute_region_probability(opinion, [1, 3])[:, 0], merged.mean)


def test_region_is_predicted_where_only_the_sum_of_its_classes_wins():
    evidence = torch.tensor([100.0, 1, 1])[None, :, None, None].repeat(1, 1, 8, 8)
    evidence[:, :, 2:6] = torch.tensor([40.0, 30, 30])[:, None, None]
    label = torch.zeros(1, 1, 8, 8, dtype=torch.long)
    label[:, :, 2:4] = 1
    label[:, :, 5] = -1
    metric = RegionScores(plan=PLAN)
    metric.update(MetricInput(Dirichlet(evidence.log(), "exp"), label))
    values = metric.compute()
    assert values["dice_whole"] == values["region_dice"] == pytest.approx(2 * 16 / (24 + 16))
    assert (values["hd95_whole"], values["dice_region_7"]) == (1, None)


def test_streamed_logits_give_the_same_scores():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(1, 3, 12, 12, generator=generator)
    label = torch.randint(3, (1, 1, 12, 12), generator=generator)
    stream = LogitStream(logits.shape, lambda: partial(crop_box, logits), strip_count=3)
    metrics = [RegionScores(plan=PLAN), RegionScores(plan=PLAN)]
    for metric, source in zip(metrics, (logits, stream), strict=True):
        update_metrics([metric], EvidentialHead(), source, label)
    stream.feed_consumers()
    assert metrics[1].compute() == metrics[0].compute()
