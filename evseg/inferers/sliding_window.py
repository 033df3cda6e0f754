"""Sliding-window inference with mixed precision and test-time augmentation."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from fractions import Fraction
from functools import partial, reduce
from itertools import product
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
from monai.inferers import Inferer, sliding_window_inference
from monai.networks import eval_mode
from torch import Tensor, nn

from evseg import logit_stream
from evseg.inferers.window_blender import MAX_BATCH_PIXELS, WINDOW_OVERLAP, WindowBlender
from evseg.logit_stream import Box, BoxReader, LogitStream, create_full_box, crop_box, resize_reader
from evseg.networks.encoder_unet import STRIDE, pad_reflect_to_multiple
from evseg.networks.heads import to_plain_tensor
from evseg.transforms.preprocessing import resize
from evseg.utils.device import autocast_context, to_channels_last
from evseg.utils.errors import UserError, check_choice

Network = Callable[..., Tensor]

ZOOM_STEPS = 4
"""Each zoom factor is a multiple of 1 / ZOOM_STEPS."""

_BUFFER_LOGITS_PER_PIXEL = 4
_MIN_BUFFER_LOGITS = 2**27
"""A stream that would buffer more than both limits is read in strips. A window runs once for each strip it overlaps."""
_MAX_EXPECTED_CHANNELS = 2**10

_channel_counts: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


class _ZoomLevel(NamedTuple):
    """The views of test-time augmentation that share a zoom factor.

    Attributes:
        network: for that zoom.
        images: zoomed and padded.
        views: the axes along which each view is flipped.
        zoomed_size: the part of the logits that is resampled.
        size: the size that it is resampled to, which is at least that of the input.
    """

    network: Network
    images: Tensor
    views: Sequence[tuple[int, ...]]
    zoomed_size: tuple[int, ...]
    size: tuple[int, ...]


def _crop_to_size(padded: Tensor, size: Sequence[int]) -> Tensor:
    return crop_box(padded, create_full_box(size)).contiguous()


class FlipSlidingWindowInferer(Inferer):
    """Returns float32 logits at the input's resolution, so that no loss or metric is computed in low precision.

    Args:
        roi_size: the training patch size. An image is covered with overlapping, blended windows of this size.
            None for a single pass.
        max_single_pass_pixels: the largest window for a network that declares ``accepts_any_size``.
        flips: average the logits over all axis flips: 4 passes in 2D, 8 in 3D.
        zooms: with ``flips``, the flipped views cycle through these zoom factors, at no additional passes.
        precision: ``auto`` is bfloat16 where the hardware supports it; ``float32`` is the same on every machine.
            So is ``int8`` here, for which the network itself is replaced.
        supports_flips: whether the network was trained with flips. If not, ``flips`` is refused.
    """

    def __init__(
        self,
        *,
        roi_size: Sequence[int] | None = None,
        max_single_pass_pixels: int = 2**21,
        flips: bool = False,
        zooms: Sequence[float] = (1.0,),
        precision: str = "auto",
        supports_flips: bool = True,
    ) -> None:
        check_choice("precision", precision, ("auto", "float32", "int8"))
        if not zooms or any(zoom <= 0 or zoom * ZOOM_STEPS % 1 for zoom in zooms):
            raise UserError(f"zooms={zooms} must list positive multiples of {1 / ZOOM_STEPS}.")
        if flips and not supports_flips:
            raise UserError(
                "flips=true requires a model that was trained with flips, but plan::mirror is false. "
                "Use --flips false, or train with --plan::mirror true if no class is the mirror image of another."
            )
        self.roi_size = roi_size
        self.max_single_pass_pixels = max_single_pass_pixels
        self.flips = flips
        self.zooms = [Fraction(zoom) for zoom in zooms]
        self.precision = precision
        self.supports_flips = supports_flips

    def with_flips(self, flips: bool) -> FlipSlidingWindowInferer:
        inferer = copy(self)
        inferer.flips = flips
        return inferer

    def _run_network(self, network: Network, images: Tensor) -> Tensor:
        with autocast_context(images.device, self.precision):
            return network(to_channels_last(images)).float()

    def _get_window_size(self, network: Network, shape: torch.Size) -> list[int] | None:
        """Return None for a single pass."""
        accepts_any_size = getattr(network, "accepts_any_size", False)
        if self.roi_size is None or (accepts_any_size and shape.numel() <= self.max_single_pass_pixels):
            return None
        if not accepts_any_size:
            return list(self.roi_size)
        factor = max(1, int((self.max_single_pass_pixels / math.prod(self.roi_size)) ** (1 / len(shape))))
        return [min(factor * size, limit) for size, limit in zip(self.roi_size, shape, strict=True)]

    def _infer_sliding_window(self, network: Network, images: Tensor) -> Tensor:
        window = self._get_window_size(network, images.shape[2:])
        if window is None:
            return self._run_network(network, images)
        window_batch_size = max(1, MAX_BATCH_PIXELS // math.prod(window))
        logits = sliding_window_inference(
            images,
            window,
            window_batch_size,
            partial(self._run_network, network),
            overlap=WINDOW_OVERLAP,
            mode="gaussian",
            padding_mode="replicate",
        )
        return cast(Tensor, logits)

    def _infer_views(self, network: Network, images: Tensor, flip_axes: Sequence[tuple[int, ...]]) -> Iterator[Tensor]:
        view_batch_size = max(1, MAX_BATCH_PIXELS // images[:, 0].numel())
        for start in range(0, len(flip_axes), view_batch_size):
            batch_axes = flip_axes[start : start + view_batch_size]
            outputs = self._infer_sliding_window(network, torch.cat([images.flip(axes) for axes in batch_axes]))
            for axes, logits in zip(batch_axes, outputs.chunk(len(batch_axes)), strict=True):
                yield logits.flip([axis for axis in axes if axis < logits.ndim])

    def _iterate_zoom_levels(self, network: Network, images: Tensor) -> Iterator[_ZoomLevel]:
        if not self.flips:
            yield _ZoomLevel(network, images, [()], images.shape[2:], images.shape[2:])
            return
        axis_choices = [((), (axis,)) for axis in range(2, images.ndim)]
        views = [sum(choice, ()) for choice in product(*axis_choices)]
        stride = STRIDE if getattr(network, "accepts_any_size", False) else 1
        for index, zoom in enumerate(self.zooms[: len(views)]):
            # Padding aligns each view's pooling grid with the top left corner, so a slide's blocks match the whole.
            padded = pad_reflect_to_multiple(images, zoom.denominator)
            zoomed_size = tuple(int(zoom * size) for size in padded.shape[2:])
            yield _ZoomLevel(
                network.with_zoom(float(zoom)) if hasattr(network, "with_zoom") else network,
                pad_reflect_to_multiple(resize(padded, zoomed_size), stride),
                views[index :: len(self.zooms)],
                zoomed_size,
                tuple(padded.shape[2:]),
            )

    def _infer_with_flips(self, network: Network, images: Tensor) -> Tensor:
        total = images.new_zeros(())
        for level in self._iterate_zoom_levels(network, images):
            logits = reduce(operator.add, self._infer_views(level.network, level.images, level.views))
            if logits.ndim > 2:
                logits = _crop_to_size(resize(_crop_to_size(logits, level.zoomed_size), level.size), images.shape[2:])
            total = total + logits
        return total / 2 ** (images.ndim - 2)

    def _predict_windows(self, network: Any, windows: Tensor) -> Tensor:
        """A stream runs the network after the evaluator has restored its mode."""
        with eval_mode(network):
            return self._run_network(network, windows)

    def count_channels(self, network: nn.Module, image: Tensor) -> int:
        """Return the number of output channels, or 0 if they cannot be streamed. The first call runs ``network``."""
        if self.roi_size is None:
            return 0
        if network not in _channel_counts:
            size = [STRIDE] * len(self.roi_size) if getattr(network, "accepts_any_size", False) else self.roi_size
            output = self._predict_windows(network, image.new_zeros(*image.shape[:2], *size))
            _channel_counts[network] = output.shape[1] if output.shape[2:] == tuple(size) else 0
        return _channel_counts[network]

    def create_stream(self, inputs: Tensor, network: nn.Module, output_pixel_count: int = 0) -> LogitStream | None:
        """Return the logits of a large case as a stream, or None if a tensor of them is small enough.

        ``output_pixel_count`` is the size to which the caller will resample them.
        """
        pixel_count = max(inputs.shape[2:].numel(), output_pixel_count)
        limit = logit_stream.MAX_TENSOR_LOGITS
        if self.roi_size is None or len(inputs) > 1 or pixel_count * _MAX_EXPECTED_CHANNELS <= limit:
            return None
        channel_count = self.count_channels(network, inputs)
        if pixel_count * channel_count <= limit:
            return None
        levels = list(self._iterate_zoom_levels(network, to_plain_tensor(inputs)))
        view_count = sum(len(level.views) for level in levels)
        shapes = [level.images.shape[2:] for level in levels]
        windows = [self._get_window_size(network, shape) or shape for shape in shapes]
        buffer_pixels = sum(window[0] * shape[1:].numel() for window, shape in zip(windows, shapes, strict=True))

        def open_reader() -> BoxReader:
            readers = []
            for level, window in zip(levels, windows, strict=True):
                blender = WindowBlender(
                    level.images, partial(self._predict_windows, level.network), window, level.views
                )
                readers.append(resize_reader(blender, level.zoomed_size, level.size))

            def read_mean(box: Box) -> Tensor:
                return reduce(operator.add, (read(box) for read in readers)).div_(view_count)

            return read_mean if view_count > 1 else readers[0]

        max_buffer_logits = max(_BUFFER_LOGITS_PER_PIXEL * pixel_count, _MIN_BUFFER_LOGITS)
        strip_count = math.ceil(buffer_pixels * channel_count / max_buffer_logits)
        return LogitStream(torch.Size([1, channel_count, *inputs.shape[2:]]), open_reader, strip_count)

    def __call__(self, inputs: Tensor, network: Network, *args: Any, **kwargs: Any) -> Tensor:
        """Return the logits of ``(batch, channel, *spatial)`` inputs."""
        return self._infer_with_flips(network, inputs) if self.flips else self._infer_sliding_window(network, inputs)


def get_inferer_settings(inferer: Callable[..., Any]) -> dict[str, Any]:
    """Return the settings that change the distribution of the logits, and therefore their calibration."""
    flips = isinstance(inferer, FlipSlidingWindowInferer) and inferer.flips
    roi_size = getattr(inferer, "roi_size", None)
    return {
        "flips": flips,
        "zooms": [float(zoom) for zoom in cast(FlipSlidingWindowInferer, inferer).zooms] if flips else [1.0],
        "roi_size": list(roi_size) if isinstance(roi_size, Sequence) else roi_size,
        "max_single_pass_pixels": getattr(inferer, "max_single_pass_pixels", None),
    }
