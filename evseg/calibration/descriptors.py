"""Descriptors of image regions: pooled encoder features, from which novelty is computed.

Maps are on a grid of cells, each of ``cell_size`` network pixels. A classifier has one descriptor per image.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional

from evseg.networks.features import hook_layers
from evseg.networks.heads import to_plain_tensor

TEXTURE = "<texture>"
SPECTRUM = "<spectrum>"
BRIGHTNESS = "<brightness>"
"""The keys of the input's statistics among the features. No submodule can have these names."""

_WINDOW = 3
"""Descriptors are averaged over this many cells along each axis."""
_MIN_WEIGHT = 1e-6
_TEXTURE_FLOOR = 0.02
"""Added before the logarithm. It is about one grey level of a standardized 8-bit image."""
_SPECTRUM_FLOOR = 0.005
_SPECTRUM_LEVELS = 3


@dataclass(frozen=True)
class Descriptors:
    """
    Attributes:
        features: ``(batch, channel, *grid)`` for each layer, and for each statistic of the input.
        intensity: ``(batch, 1, *grid)``, the mean of the input's channels; None for a classifier.
        weights: ``(batch, 1, *grid)``, the local contrast. It is near 0 on glass and air. None for a classifier.
        is_glass: ``(batch, 1, *grid)``, the cells in or next to bare glass; None if the images cannot show glass.
    """

    features: dict[str, Tensor]
    intensity: Tensor | None = None
    weights: Tensor | None = None
    is_glass: Tensor | None = None


def _is_eager_cpu(maps: Tensor) -> bool:
    """Return whether values can be read without synchronizing a device or breaking an exported graph."""
    return maps.is_cpu and not torch.compiler.is_compiling()


def _pool_maps(kind: str, maps: Tensor, *arguments: object, **options: object) -> Tensor:
    return getattr(functional, f"{kind}_pool{maps.ndim - 2}d")(maps, *arguments, **options)


def _smooth_cells(maps: Tensor) -> Tensor:
    """Replicate padding also supports axes that are shorter than the window."""
    sums = functional.pad(maps, [_WINDOW // 2] * 2 * (maps.ndim - 2), "replicate")
    for axis in range(2, maps.ndim):  # separable sums are several times faster than avg_pool3d
        sums = reduce(torch.add, (sums.narrow(axis, start, maps.shape[axis]) for start in range(_WINDOW)))
    return sums / _WINDOW ** (maps.ndim - 2)


def _pool_to_cells(maps: Tensor, kernel: Sequence[int]) -> Tensor:
    """The last cell along an axis may be incomplete, and is then padded by replication."""
    excesses = [step - 1 for step in kernel]
    if not torch.compiler.is_compiling():
        excesses = [-size % step for size, step in zip(maps.shape[2:], kernel, strict=True)]
    maps = maps.float() if maps.ndim == 5 else maps  # avg_pool3d has no bfloat16 kernel on the CPU
    if any(excesses):
        maps = functional.pad(maps, [side for excess in reversed(excesses) for side in (0, excess)], "replicate")
    if not (_is_eager_cpu(maps) and maps.is_contiguous()) or maps.dtype != torch.float32:
        return _pool_maps("avg", maps, list(kernel)).float()
    for axis, step in enumerate(kernel, 2):  # in this memory format, avg_pool is not vectorized
        maps = reduce(torch.add, maps.unflatten(axis, (-1, step)).unbind(axis + 1))
    return maps / math.prod(kernel)


def crop_to_shape(maps: Tensor, shape: Sequence[int]) -> Tensor:
    for axis, size in enumerate(shape, 2):
        maps = maps.narrow(axis, 0, size)
    return maps


def _fill_with_mean(maps: Tensor, is_missing: Tensor) -> Tensor:
    """Replace the missing values by the mean of the others, in each channel; by that of all, if all are missing."""
    if _is_eager_cpu(maps) and not is_missing.any():
        return maps
    axes = list(range(2, maps.ndim))
    weights = (~is_missing).float() + _MIN_WEIGHT
    return torch.where(is_missing, (maps * weights).sum(axes, keepdim=True) / weights.sum(axes, keepdim=True), maps)


def _iterate_differences(maps: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the differences to the previous and to the next pixel, for each spatial axis."""
    padded = functional.pad(maps, [1, 1] * (maps.ndim - 2), "replicate")
    for axis in range(2, padded.ndim):
        strip = padded[(..., *(slice(None) if other == axis else slice(1, -1) for other in range(2, padded.ndim)))]
        yield strip.narrow(axis, 0, maps.shape[axis]) - maps, strip.narrow(axis, 2, maps.shape[axis]) - maps


def _describe_spectrum(images: Tensor, channel_mean: Tensor, cell_size: Sequence[int]) -> Tensor:
    """Return the log mean absolute second difference along each axis, for each level of an image pyramid.

    Tissue varies widely in contrast, but little in the ratios between scales, and between brightness and colour.
    The channels are the mean, and the deviations from it of all channels but one.
    """
    maps = torch.cat([channel_mean, images[:, :1] - channel_mean, images[:, 2:] - channel_mean][: images.shape[1]], 1)
    kernel = list(cell_size)
    energies = []
    for level in range(_SPECTRUM_LEVELS):
        if level:
            factors = [min(size, 2) for size in kernel]
            maps = _pool_to_cells(maps, factors)
            kernel = [size // factor for size, factor in zip(kernel, factors, strict=True)]
        energies += [_pool_to_cells((before + after).abs(), kernel) for before, after in _iterate_differences(maps)]
    return (_smooth_cells(torch.cat(energies, 1)) + _SPECTRUM_FLOOR).log()


def _describe_texture(intensity: Tensor, cell_size: Sequence[int]) -> Tensor:
    """Return the mean log and the log mean of the absolute second difference along each axis.

    A network that is trained on few cases learns to ignore the noise level, which these statistics measure.
    A slice that equals its neighbour is padding, whose lack of texture would widen the fitted density.
    """
    differences = []
    is_padding = torch.zeros_like(intensity, dtype=torch.bool)
    for axis, (backward, forward) in enumerate(_iterate_differences(intensity), 2):
        differences.append(backward + forward)
        other_axes = [other for other in range(2, intensity.ndim) if other != axis]
        for difference in (backward, forward):
            is_padding = is_padding | (difference.abs().amax(other_axes, keepdim=True) == 0)
    magnitudes = torch.cat(differences, 1).abs() + _TEXTURE_FLOOR
    logarithms = _fill_with_mean(magnitudes.log(), is_padding)
    magnitudes = _fill_with_mean(magnitudes, is_padding)
    mean_log = _smooth_cells(_pool_to_cells(logarithms, cell_size))
    return torch.cat([mean_log, _smooth_cells(_pool_to_cells(magnitudes, cell_size)).log()], 1)


def _dilate_cells(maps: Tensor) -> Tensor:
    return _pool_maps("max", maps, _WINDOW, 1, _WINDOW // 2)


def remove_small_peaks(scores: Tensor) -> Tensor:
    """Apply a morphological opening. Isolated high scores are common in clean images, while artefacts are extended.

    The whole window must fit inside the image, since a network's zero padding causes narrow peaks at the borders.
    """
    eroded = -_dilate_cells(-scores)
    for axis in range(2, scores.ndim):
        index = torch.arange(scores.shape[axis], device=scores.device)
        eroded = eroded.index_select(axis, index.clamp_min(1).minimum((index[-1] - 1).clamp_min(0)))
    return _dilate_cells(eroded)


def _find_glass_cells(cell_colors: Tensor, levels: Sequence[float]) -> Tensor:
    """Return the cells in or next to an extended region whose every channel exceeds its entry of ``levels``."""
    excess = cell_colors.transpose(1, -1) - cell_colors.new_tensor(levels)
    eroded = -_dilate_cells(-excess.transpose(1, -1).amin(1, keepdim=True))
    return _dilate_cells(_dilate_cells(eroded)) > 0


def compute_weighted_median(maps: Tensor, weights: Tensor) -> Tensor:
    """Return each channel's median over the cells, with singleton spatial axes."""
    values = maps.flatten(2).contiguous()
    # NumPy's sort is vectorized, unlike torch's on the CPU.
    order = torch.from_numpy(values.detach().numpy().argsort()) if _is_eager_cpu(values) else values.sort(2)[1]
    cumulative = weights.flatten(2).expand_as(values).gather(2, order).cumsum(2)
    index = order.gather(2, (cumulative < cumulative[..., -1:] / 2).sum(2, keepdim=True))
    return values.gather(2, index).reshape(*maps.shape[:2], *[1] * (maps.ndim - 2))


def run_with_descriptors(
    network: nn.Module,
    images: Tensor,
    layers: Mapping[str, Sequence[int]],
    cell_size: Sequence[int],
    glass_levels: Sequence[float] = (),
) -> tuple[Tensor, Descriptors]:
    """Return the logits and the descriptors from one forward pass.

    Args:
        network: any module.
        images: ``(batch, channel, *spatial)``.
        layers: the stride of each submodule whose output is described. It must divide ``cell_size``.
        cell_size: in input pixels; empty for a classifier.
        glass_levels: the value of each channel above which a region is bare glass; empty if there is none.
    """
    features: dict[str, Tensor] = {}

    def pool_features(name: str, output: Tensor) -> None:
        output = to_plain_tensor(output)
        if cell_size:
            kernel = [size // stride for size, stride in zip(cell_size, layers[name], strict=True)]
            features[name] = _pool_to_cells(output, kernel)
        else:
            mean = output.float().flatten(2).mean(2)
            features[name] = mean.sign() * mean.abs().sqrt()  # closer to a Gaussian than rectified means are

    with hook_layers(network, layers, pool_features):
        logits = network(images)
    if not cell_size:
        with torch.autocast(images.device.type, enabled=False):
            images = to_plain_tensor(images).float()
            spectrum = _describe_spectrum(images, images.mean(1, keepdim=True), images.shape[2:])
        return logits, Descriptors(features | {SPECTRUM: spectrum.flatten(2)[..., 0]})
    with torch.autocast(images.device.type, enabled=False):
        images = to_plain_tensor(images).float().contiguous()  # with few channels, channels-last is slow
        channel_mean = images.mean(1, keepdim=True)
        cell_colors = _pool_to_cells(images, cell_size)
        cell_means = cell_colors.mean(1, keepdim=True)
        intensity = _smooth_cells(cell_means)
        contrast = (_smooth_cells(cell_means.square()) - intensity.square()).clamp_min(0).sqrt()
        weights = contrast.minimum(contrast.mean(list(range(2, contrast.ndim)), keepdim=True)) + _MIN_WEIGHT
        # A network may pad its input, which adds cells.
        features = {name: _smooth_cells(crop_to_shape(maps, intensity.shape[2:])) for name, maps in features.items()}
        features[TEXTURE] = _describe_texture(channel_mean, cell_size)
        if max(cell_size) >= 2 ** (_SPECTRUM_LEVELS - 1):  # with fewer levels, it only repeats the texture
            features[SPECTRUM] = _describe_spectrum(images, channel_mean, cell_size)
        features[BRIGHTNESS] = _smooth_cells(cell_colors).amax(1, keepdim=True)
        is_glass = _find_glass_cells(cell_colors, glass_levels) if glass_levels else None
    return logits, Descriptors(features, intensity, weights, is_glass)
