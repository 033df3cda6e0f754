"""Runs a trained network on held-out cases, and fits its calibrations."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from evseg.calibration.conformal import (
    REVIEW_SCORES,
    compute_conformal_threshold,
    count_required_cases,
    estimate_review_threshold,
)
from evseg.calibration.density import FeatureDensity
from evseg.calibration.density_cases import DensityFitter
from evseg.calibration.density_fit import Inferer
from evseg.calibration.ood import OODDetector, extract_features
from evseg.calibration.quality import fit_quality, measure_quality
from evseg.calibration.scaling import LogitScaling, fit_logit_scaling, transfer_logit_scaling
from evseg.calibration.sizes import estimate_sizes, fit_conformal_sizes
from evseg.calibration.stored import Calibration
from evseg.control import LogitSample
from evseg.control.state import compute_balanced_indices
from evseg.data.datasets import CaseSubset
from evseg.data.loaders import Batch
from evseg.engines.evaluator import stream_logits
from evseg.inferers.ensemble import Ensemble
from evseg.inferers.sliding_window import FlipSlidingWindowInferer, get_inferer_settings
from evseg.metrics import ErrorRanking, MetricInput
from evseg.metrics.sizes import measure_sizes
from evseg.metrics.streaming import summarize_cases
from evseg.networks import SoftmaxHead
from evseg.utils import distributed
from evseg.utils.labels import IGNORE_INDEX

Outputs = Iterable[tuple[Any, Tensor]]
"""The logits and the label of each batch."""

_PIXELS_PER_CASE = 16384
_PIXELS_PER_FOLD_CASE = 4096


class Member(NamedTuple):
    """A network, and batches of cases that it was not trained on."""

    network: nn.Module
    held_out: Iterable[Batch]


def _concatenate_samples(samples: Sequence[LogitSample]) -> LogitSample:
    return LogitSample(*(torch.cat(tensors, 2) for tensors in zip(*samples, strict=True)))


class Calibrator:
    """Fits a :class:`Calibration` for each supported inferer setting.

    Args:
        network: the trained network.
        inferer: the bundle's default inferer. If it supports flips, the opposite setting is calibrated too.
        head: converts logits to an opinion.
        validation: batches that fit the logit scaling and select the review score.
        review: single-case batches that set the review threshold and the size intervals, and were not used before.
            None for a model without a review region.
        review_level: the fraction of a case's incorrect pixels that the review region must contain.
        in_distribution: the cases that the out-of-distribution detector is fitted to.
        density_fitter: fits the feature density; None for a model without novelty.
        balance: fit the scaling for a uniform class distribution, for a model that was trained with class balancing.
    """

    def __init__(
        self,
        *,
        network: nn.Module,
        inferer: Inferer,
        head: SoftmaxHead,
        validation: Iterable[Batch],
        review: Iterable[Batch] | None = None,
        review_level: float = 0.8,
        in_distribution: CaseSubset | None = None,
        density_fitter: DensityFitter | None = None,
        balance: bool = False,
    ) -> None:
        count_required_cases(review_level)  # validates the level before training starts
        self.network = network
        self.inferer = inferer
        self.head = head
        self.validation = validation
        self.review = review
        self.review_level = review_level
        self.in_distribution = in_distribution
        self.density_fitter = density_fitter
        self.balance = balance

    def _sample_logits(self, outputs: Outputs, pixel_count: int = _PIXELS_PER_CASE) -> list[LogitSample]:
        """Return each case's logits and labels at evenly spaced pixels."""
        local_samples = []
        for logits, label in outputs:
            cases = logits.split(1) if len(label) > 1 else [logits]  # a stream is one case
            for case_logits, case_label in zip(cases, label.split(1), strict=True):
                sample = LogitSample.subsample(case_logits, case_label, pixel_count)
                local_samples.append(
                    LogitSample(self.head.select_class_logits(sample.logits).cpu(), sample.label.cpu())
                )
        return distributed.gather_shards(local_samples)

    def _fit_scaling(self, samples: Sequence[LogitSample]) -> LogitScaling:
        logits, label = _concatenate_samples(samples)
        pixel_counts = torch.tensor([sample.label.numel() for sample in samples])
        case_indices = torch.arange(len(samples)).repeat_interleave(pixel_counts)
        indices = (label.flatten() != IGNORE_INDEX).nonzero()[:, 0]
        if self.balance:
            indices = indices[compute_balanced_indices(label[0, 0, indices])]
        return fit_logit_scaling(self.head, logits[..., indices], label[..., indices], case_indices[indices])

    def _split_cases(self, outputs: Outputs, scaling: LogitScaling) -> Iterator[MetricInput]:
        for logits, label in outputs:
            yield from summarize_cases(partial(scaling, self.head), logits, label)

    def _find_threshold(self, samples: Sequence[LogitSample], scaling: LogitScaling) -> float | None:
        logits, label = _concatenate_samples(samples)
        ranking = ErrorRanking()
        ranking.update(MetricInput(scaling(self.head, logits), label))
        return ranking.compute()["threshold"]

    def _estimate_calibration(self, models: Sequence[Member], inferer: Inferer) -> Calibration:
        """Fit everything that needs no guarantee, on the cases that each of ``models`` did not train on."""

        def predict_cases() -> Outputs:
            return chain.from_iterable(stream_logits(batches, network, inferer) for network, batches in models)

        samples = self._sample_logits(predict_cases(), _PIXELS_PER_CASE if len(models) == 1 else _PIXELS_PER_FOLD_CASE)
        scaling = self._fit_scaling(samples)
        calibration = Calibration(
            scaling=scaling,
            threshold=self._find_threshold(samples, scaling),
            uncalibrated_threshold=self._find_threshold(samples, LogitScaling()),
            inferer=get_inferer_settings(inferer),
        )
        if self.review is None:
            return calibration
        review = estimate_review_threshold(list(self._split_cases(samples, scaling)), self.review_level)
        cases = self._split_cases(predict_cases(), scaling)
        measurements = distributed.gather_shards([(measure_sizes(case), measure_quality(case)) for case in cases])
        sizes, qualities = zip(*measurements, strict=True)
        return replace(calibration, review=review, size=estimate_sizes(sizes), quality=fit_quality(qualities))

    def _sample_validation(self, network: nn.Module, inferer: Inferer) -> list[LogitSample]:
        return self._sample_logits(stream_logits(self.validation, network, inferer), _PIXELS_PER_FOLD_CASE)

    def _transfer_calibration(
        self, calibration: Calibration, member_samples: Sequence[LogitSample], samples: Sequence[LogitSample]
    ) -> Calibration:
        """Adapt the members' out-of-fold ``calibration`` to a model that has trained on all of their cases.

        ``member_samples`` and ``samples`` are the validation logits of the members and of that model.
        """
        logits, member_logits = (_concatenate_samples(items).logits for items in (samples, member_samples))
        return replace(
            calibration,
            scaling=transfer_logit_scaling(self.head, calibration.scaling, logits, member_logits),
            uncalibrated_threshold=self._find_threshold(samples, LogitScaling()),
        )

    def _add_guarantees(self, calibration: Calibration, network: nn.Module, inferer: Inferer) -> Calibration:
        """Replace each estimate by its conformal value, if the review cases are enough for that."""
        review = calibration.review
        if self.review is None or review is None:
            return calibration
        local_scores = []
        local_sizes = []
        for case in self._split_cases(stream_logits(self.review, network, inferer), calibration.scaling):
            local_sizes.append(measure_sizes(case))
            scores = case.select_valid(REVIEW_SCORES[review.score](case.opinion, None))
            local_scores.append(scores[~case.correct].cpu())
        error_scores = distributed.gather_shards(local_scores)
        if (threshold := compute_conformal_threshold(error_scores, self.review_level)) is not None:
            review = replace(review, threshold=threshold, cases=len(error_scores))
        size = fit_conformal_sizes(distributed.gather_shards(local_sizes)) or calibration.size
        return replace(calibration, review=review, size=size)

    def fit_density(self) -> FeatureDensity | None:
        return None if self.density_fitter is None else self.density_fitter.fit(self.network, self.inferer)

    def fit(self, members: Sequence[Member] = (), *, include_ensemble: bool = True) -> list[Calibration]:
        """Return the calibration of the default setting, followed by those of the other settings.

        The out-of-fold predictions of a cross-validation's ``members`` replace the validation cases. With
        ``include_ensemble``, their ensemble is calibrated too.
        """
        detector = None
        if self.in_distribution is not None:
            detector = OODDetector.fit([extract_features(sample.image) for sample in self.in_distribution])
        inferers = [self.inferer]
        if isinstance(self.inferer, FlipSlidingWindowInferer) and self.inferer.supports_flips:
            inferers.append(self.inferer.with_flips(not self.inferer.flips))
        networks = {0: self.network}
        if members and include_ensemble:
            networks[len(members)] = Ensemble(member.network for member in members)
        calibrations = []
        for inferer in inferers:
            estimate = self._estimate_calibration(members or [Member(self.network, self.validation)], inferer)
            member_samples = [item for member in members for item in self._sample_validation(member.network, inferer)]
            for member_count, network in networks.items():
                calibration = estimate
                if members:
                    samples = self._sample_validation(network, inferer)
                    calibration = self._transfer_calibration(estimate, member_samples, samples)
                calibration = self._add_guarantees(calibration, network, inferer)
                calibrations.append(replace(calibration, familiarity=detector, members=member_count))
        return calibrations
