import pytest
import torch
from scipy.stats import mannwhitneyu

from evseg.metrics import compute_ood_metrics


def test_ood_metrics_match_reference_formulas_with_ties():
    torch.manual_seed(0)
    in_scores = (torch.rand(200) * 20).round()
    ood_scores = (torch.rand(150) * 20 + 6).round()
    expected = {
        "ood_auroc": mannwhitneyu(ood_scores, in_scores).statistic / (200 * 150),
        "ood_fpr95": (ood_scores <= in_scores.sort().values[189]).float().mean().item(),
        "ood_reject_rate": (ood_scores > 10).float().mean().item(),
    }
    assert compute_ood_metrics(in_scores, ood_scores, 10.0) == pytest.approx(expected)
