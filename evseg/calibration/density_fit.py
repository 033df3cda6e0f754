"""Fits a :class:`FeatureDensity`: Gaussians on training cases, and the layer and thresholds on held-out cases."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from monai.networks import eval_mode
from torch import Tensor, nn

from evseg.calibration.density import OFFSETS, SLOPE, Detector, FeatureDensity
from evseg.calibration.descriptors import (
    BRIGHTNESS,
    SPECTRUM,
    TEXTURE,
    Descriptors,
    crop_to_shape,
    run_with_descriptors,
)
from evseg.networks.features import Stride, find_encoder_stages
from evseg.transforms.preprocessing import resize

Inferer = Callable[..., Tensor]

_SHRINKAGE = 1e-3
"""This fraction of the mean eigenvalue is added to the covariance's diagonal."""
_MIN_VARIANCE = 1e-8
_MIN_RANGE = 1e-3
_QUANTILES = (0.5, 0.99)
_MIN_QUANTILE_GAP = 0.05
_MAX_SAMPLES_PER_WINDOW = 1024
_MIN_TISSUE_SAMPLES = 256
_CELLS_PER_PATCH = 24
_MAX_CELL_SIZE = 8
_MIN_POOLED_AXIS = 16
_MAX_CLASSIFIER_STAGES = 4
_PROBE_IMAGE_COUNT = 4
_PROBE_ZOOM = 3


class _DescriptorRecorder(nn.Module):
    """Stands in for the network inside an inferer, so that descriptors come from the windows that inference uses."""

    def __init__(
        self,
        network: nn.Module,
        layers: Mapping[str, Stride],
        cell_size: Sequence[int],
        glass_levels: Sequence[float] = (),
    ) -> None:
        super().__init__()
        self.network = network
        self.layers = layers
        self.cell_size = cell_size
        self.glass_levels = glass_levels
        self.accepts_any_size = getattr(network, "accepts_any_size", False)
        self.windows: list[Descriptors] = []

    def forward(self, images: Tensor) -> Tensor:
        logits, descriptors = run_with_descriptors(self.network, images, self.layers, self.cell_size, self.glass_levels)
        self.windows.append(descriptors)
        return logits

    def compute_descriptors(self, batches: Iterable[Tensor], inferer: Inferer, zoom: float = 1.0) -> list[Descriptors]:
        self.windows = []
        device = next(self.network.parameters()).device
        for images in batches:
            inferer(_zoom_images(images.to(device), zoom), self)
        return self.windows


def _zoom_images(images: Tensor, zoom: float) -> Tensor:
    return resize(images, tuple(max(1, round(zoom * size)) for size in images.shape[2:]))


def _subsample_cells(maps: Tensor) -> Tensor:
    """Return ``(channel, sample)`` values from evenly spaced cells of each window."""
    cells = maps.reshape(*maps.shape[:2], -1)
    return cells[..., :: (cells.shape[2] // _MAX_SAMPLES_PER_WINDOW) | 1].transpose(0, 1).flatten(1).cpu()


def _sample_values(
    detector: Detector, windows: Sequence[Descriptors], compute_maps: Callable[[Descriptors], Tensor]
) -> Tensor:
    """Return ``(channel, sample)`` values of all windows. The spectrum of glass would hide changes in tissue."""
    samples = torch.cat([_subsample_cells(compute_maps(window)) for window in windows], 1)
    glass_masks = [_subsample_cells(window.is_glass)[0] for window in windows if window.is_glass is not None]
    if detector.kind != "spectrum" or not glass_masks:
        return samples
    tissue_samples = samples[:, ~torch.cat(glass_masks)]
    return tissue_samples if tissue_samples.shape[1] >= _MIN_TISSUE_SAMPLES else samples


def _fit_gaussian(detector: Detector, windows: Sequence[Descriptors]) -> Detector:
    samples = _sample_values(detector, windows, detector.select_values).double()
    covariance = torch.cov(samples, correction=0)
    identity = torch.eye(len(covariance), dtype=torch.float64)
    covariance += (_SHRINKAGE * covariance.diagonal().mean() + _MIN_VARIANCE) * identity
    whitening = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), identity, upper=False)
    return replace(detector, mean=samples.mean(1, keepdim=True).float(), whitening=whitening.float().contiguous())


def _compute_quantiles(detector: Detector, windows: Sequence[Descriptors]) -> Tensor:
    return _sample_values(detector, windows, detector.compute_cell_scores)[0].quantile(torch.tensor(_QUANTILES))


def _fit_detector(kind: str, layer: str, training: Sequence[Descriptors], held_out: Sequence[Descriptors]) -> Detector:
    detector = Detector(kind, layer)
    if kind != "darkness":
        detector = _fit_gaussian(detector, training)
    # A few held-out cases may be less varied than the training cases, so the larger quantiles are used.
    median, upper = _compute_quantiles(detector, held_out).maximum(_compute_quantiles(detector, training)).tolist()
    gap = max(upper - median, _MIN_QUANTILE_GAP)
    return replace(detector, midpoint=median + (1 + OFFSETS[kind]) * gap, slope=SLOPE / gap)


def _has_variance(source: str, windows: Sequence[Descriptors]) -> bool:
    """A statistic that is absent or constant in every fitted window would make each other input novel."""
    maps = [window.features[source].flatten(2) for window in windows if source in window.features]
    return any(float((values.amax(2) - values.amin(2)).max()) > _MIN_RANGE for values in maps)


def _choose_cell_size(patch: Sequence[int], min_size: Stride) -> list[int]:
    sizes = [2 ** round(math.log2(max(size / _CELLS_PER_PATCH, 1 + (size >= _MIN_POOLED_AXIS)))) for size in patch]
    return [max(min(size, _MAX_CELL_SIZE), minimum) for size, minimum in zip(sizes, min_size, strict=True)]


def _select_layer(
    recorder: _DescriptorRecorder,
    inferer: Inferer,
    images: Sequence[Tensor],
    training: Sequence[Descriptors],
    held_out: Sequence[Descriptors],
) -> str:
    """Return the layer that is most sensitive to the harder of two probes: magnification and inverted contrast."""
    images = images[:_PROBE_IMAGE_COUNT]
    crop_sizes = [[math.ceil(size / _PROBE_ZOOM) for size in image.shape[2:]] for image in images]
    crops = map(crop_to_shape, images, crop_sizes)
    magnified = [resize(crop, tuple(image.shape[2:])) for crop, image in zip(crops, images, strict=True)]
    inverted = [image.amax() + image.amin() - image for image in images]
    probes = [recorder.compute_descriptors(probe, inferer) for probe in (magnified, inverted)]

    def compute_sensitivity(layer: str) -> float:
        detector = _fit_detector("global", layer, training, held_out)
        return min(
            detector.slope * (float(_compute_quantiles(detector, probe)[0]) - detector.midpoint) for probe in probes
        )

    return max(recorder.layers, key=compute_sensitivity)


@torch.no_grad()
def fit_feature_density(
    network: nn.Module,
    inferer: Inferer,
    *,
    training_images: Sequence[Tensor],
    held_out_images: Sequence[Tensor],
    patch: Sequence[int],
    zooms: Sequence[float] = (),
    glass_levels: Sequence[float] = (),
) -> FeatureDensity | None:
    """Return the density of a trained network's features, or None if it has no convolutional feature maps.

    Args:
        network: a segmentation network or a classifier.
        inferer: applies it without test-time augmentation.
        training_images: preprocessed ``(batch, channel, *spatial)`` tensors, to which the Gaussians are fitted.
        held_out_images: such tensors of other cases, which select the layer and set the thresholds.
        patch: the size of the network's input in training.
        zooms: zoom factors of test-time augmentation, which each get separate detectors.
        glass_levels: as for :class:`FeatureDensity`.
    """
    with eval_mode(network):
        example = torch.zeros(1, training_images[0].shape[1], *patch, device=next(network.parameters()).device)
        stages = find_encoder_stages(network, example)
        if not stages:
            return None
        output_shape = network(example).shape
        if len(output_shape) == 2:
            layers = dict(list(stages.items())[:_MAX_CLASSIFIER_STAGES])
            recorder = _DescriptorRecorder(network, layers, ())
            windows = [recorder.compute_descriptors(images, inferer) for images in (training_images, held_out_images)]
            image_detectors = [_fit_detector("image", layer, *windows) for layer in (*layers, SPECTRUM)]
            return FeatureDensity(dict(layers), (), output_shape[1], {1.0: image_detectors})

        cell_size = _choose_cell_size(patch, next(iter(stages.values())))
        layers = {
            name: stride
            for name, stride in stages.items()
            if all(step <= size for step, size in zip(stride, cell_size, strict=True))
        }
        recorder = _DescriptorRecorder(network, layers, cell_size, glass_levels)
        detectors = {}
        for zoom in dict.fromkeys([1.0, *zooms]):
            windows = [
                recorder.compute_descriptors(images, inferer, zoom) for images in (training_images, held_out_images)
            ]
            if zoom == 1:
                layer = _select_layer(recorder, inferer, held_out_images, *windows)
                recorder.layers = {layer: layers[layer]}
            sources = {
                "local": layer,
                "texture": TEXTURE,
                "spectrum": SPECTRUM,
                "darkness": BRIGHTNESS,
                "global": layer,
            }
            detectors[zoom] = [
                _fit_detector(kind, source, *windows)
                for kind, source in sources.items()
                if kind == "global" or _has_variance(source, windows[0])
            ]
        return FeatureDensity(dict(recorder.layers), cell_size, output_shape[1], detectors, glass_levels)
