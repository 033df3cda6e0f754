import pytest
import torch
from torch.profiler import profile

from evseg.calibration.conformal import ReviewThreshold
from evseg.logit_stream import LogitStream, crop_box
from evseg.metrics import FailureRanking, Overlap, ReviewScores, SurfaceScores, overlap
from evseg.metrics.streaming import summarize_cases
from evseg.networks import SoftmaxHead


@pytest.mark.parametrize("min_label", [0, -1])
def test_metrics_of_a_whole_case_allocate_no_int64_copy_of_it(min_label, monkeypatch):
    torch.manual_seed(0)
    logits = torch.randn(1, 3, 16, 16, 16)
    label = torch.randint(min_label, 3, (1, 1, 16, 16, 16))
    (case,) = summarize_cases(
        SoftmaxHead(), LogitStream(logits.shape, lambda: lambda box: crop_box(logits, box)), label
    )
    expected = Overlap()
    expected.update(case)
    monkeypatch.setattr(overlap, "_CHUNK_PIXELS", 500)
    review = ReviewScores(review=ReviewThreshold("doubt", 0.25, 0.8, 10, 0.1))
    metrics = [Overlap(), review, FailureRanking(), SurfaceScores()]

    with profile(profile_memory=True) as profiler:
        for metric in metrics:
            metric.update(case)

    assert metrics[0].rows == expected.rows
    assert max(event.cpu_memory_usage for event in profiler.events()) < label.nbytes
