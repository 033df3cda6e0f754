"""From a scan to the network's input: channels, orientation, resolution and intensity range."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform
from monai.utils import convert_to_numpy
from nibabel.affines import voxel_sizes
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from evseg.io.dicom_scan import DicomSource
from evseg.io.geometry import get_canonical_order, to_canonical
from evseg.io.reader import read_scan
from evseg.io.scan import MAX_PIXELS, MAX_VOXELS, Scan, resolve_undeclared_axis, validate_scan
from evseg.io.volumes import apply_nrrd_orientation
from evseg.plan import Plan, PlanLike, parse_plan
from evseg.transforms.channels import MIN_COLOR_IMAGE_FRACTION, PixelRange, compute_color_fraction
from evseg.utils.errors import UserError

_MIN_STD = 1e-12
_PIXEL_SIZE_RATIO_RANGE = (1 / 256, 16)
"""A 2D file's pixel size over the plan's. Outside this range it is a print resolution or has a wrong unit."""


def resize(images: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resample ``(batch, channel, *spatial)`` linearly to ``size``, with the same field of view."""
    if tuple(images.shape[2:]) == size:
        return images
    if len(size) == 2:
        return interpolate(images, size, mode="bilinear", antialias=size[0] < images.shape[2])
    return interpolate(images, size, mode="trilinear")


def resize_to_uint8(
    pixels: NDArray[Any], channels: int, size: Sequence[int], source: object, white_level: float | None = None
) -> NDArray[np.uint8]:
    """Convert a ``(channel, height, width)`` image to 8 bits, ``channels`` and ``size``, for classification."""
    if pixels.ndim != 3 or len(pixels) not in (1, 3):
        raise UserError(f"{source}: has shape {pixels.shape}, but classification requires a greyscale or RGB image.")
    scale = 255 / PixelRange.from_pixels(pixels).get_white_level(white_level)
    quantized = (pixels * scale).round().clip(0, 255).astype(np.uint8)
    image = Image.fromarray(quantized[0] if len(quantized) == 1 else np.moveaxis(quantized, 0, -1))
    image = image.convert("L" if channels == 1 else "RGB").resize((size[1], size[0]), Image.Resampling.BILINEAR)
    return np.moveaxis(np.atleast_3d(np.array(image)), -1, 0)


def normalize_uint8(images: Tensor, plan: Plan) -> Tensor:
    """Standardize uint8 ``(..., channel, height, width)`` images with the plan's ``mean`` and ``std``."""
    mean = 255 * torch.tensor(plan.mean).to(images.device, non_blocking=True)
    std = 255 * torch.tensor(plan.std).to(images.device, non_blocking=True)
    return (images - mean[:, None, None]) / std[:, None, None]


class Preprocess:
    """Converts a scan to the plan's channels, orientation, resolution and intensity range.

    Args:
        plan: the model's plan.
        pixel_size: pixel size of 2D images in micrometres. It overrides the files' metadata.
    """

    def __init__(self, *, plan: PlanLike, pixel_size: float | None = None) -> None:
        if pixel_size is not None and not pixel_size > 0:
            raise UserError(f"pixel_size={pixel_size} must be a positive number of micrometres.")
        self.plan = parse_plan(plan)
        self.pixel_size = pixel_size

    def get_spacing(self, scan: Scan) -> tuple[float, ...] | None:
        """Return the pixel size in millimetres along the canonical axes, or None if it is unknown."""
        if self.pixel_size is not None and scan.affine is None:
            return (self.pixel_size / 1000,) * len(scan.shape)
        return None if scan.spacing is None else tuple(scan.spacing[axis] for axis in get_canonical_order(scan))

    def get_zoom(self, scan: Scan) -> NDArray[np.float64]:
        """Return the resampling factor along each canonical axis."""
        if self.plan.image_size:
            return np.full(2, self.plan.scale * self.plan.image_size / math.sqrt(math.prod(scan.shape)))
        spacing = self.get_spacing(scan)
        ratios = np.divide(spacing, self.plan.spacing) if spacing and self.plan.spacing else np.ones(len(scan.shape))
        zoom = self.plan.scale * ratios
        if self.plan.slice_axis is not None:  # the network sees one slice at a time, so slices are not interpolated
            zoom[self.plan.slice_axis] = 1
        return zoom

    def _check_pixel_size(self, scan: Scan, source: object) -> None:
        is_unused = self.pixel_size is not None or self.plan.image_size is not None
        if is_unused or scan.affine is not None or not (scan.spacing and self.plan.spacing):
            return
        ratios = np.divide(scan.spacing, self.plan.spacing)
        if ratios.min() < _PIXEL_SIZE_RATIO_RANGE[0] or ratios.max() > _PIXEL_SIZE_RATIO_RANGE[1]:
            raise UserError(
                f"{source}: declares a pixel size of {1000 * scan.spacing[0]:.4g} micrometres, but the model's is "
                f"{1000 * self.plan.spacing[0]:.4g}. It may be a print resolution. Specify the pixel size in "
                "micrometres with --pixel_size."
            )

    def _convert_channels(self, scan: Scan, source: object) -> NDArray[Any]:
        pixels = scan.pixels
        expected_channels = self.plan.channels
        expected_dims = len(self.plan.patch)
        if len(scan.shape) > expected_dims and isinstance(scan.header, DicomSource):
            raise UserError(
                f"{source}: its series was read as one volume, as a 3D mask, SEG or RTSTRUCT requires, but the model "
                "requires 2D images. Give each slice a label with its file's name, or use a 3D model."
            )
        if len(scan.shape) != expected_dims:
            raise UserError(f"{source}: is {len(scan.shape)}D, but the model requires {expected_dims}D images.")
        if expected_dims == 2 and (len(pixels), expected_channels) == (1, 3):
            return pixels.repeat(3, 0)
        if (len(pixels), expected_channels) == (3, 1) and (pixels == pixels[:1]).all():
            return pixels[:1]
        is_rgb = expected_dims == 2 and (len(pixels), expected_channels) == (3, 1)
        if is_rgb and (self.plan.grayscale or compute_color_fraction(pixels) < MIN_COLOR_IMAGE_FRACTION):
            return pixels.mean(0, np.float32, keepdims=True)
        if len(pixels) != expected_channels:
            raise UserError(f"{source}: has {len(pixels)} channels, but the model was trained on {expected_channels}.")
        return pixels

    def _rescale_channels(self, image: Tensor, scan: Scan, references: Tensor) -> None:
        """Apply in place the part of each channel's normalization that depends on the scan or on ``references``."""
        schemes = self.plan.get_normalizations()
        white_level = 1.0
        if "rgb" in schemes or ("fixed" in schemes and len(scan.shape) == 2):
            maximum = scan.white_level or float(scan.pixels.max())
            white_level = PixelRange(scan.pixels.dtype, maximum).get_white_level(self.plan.white_level)
        for channel, reference, scheme in zip(image, references, schemes, strict=True):
            if scheme in ("rgb", "fixed"):
                channel.div_(white_level)
            elif scheme == "mri":
                std, mean = torch.std_mean(reference, correction=0)
                channel.sub_(mean).div_(std.clamp_min(_MIN_STD))
            elif scheme == "minmax":
                minimum, maximum = reference.aminmax()
                channel.sub_(minimum).div_((maximum - minimum).clamp_min(_MIN_STD))

    def __call__(
        self, scan: Scan, source: object = "image", size: tuple[int, ...] | None = None, sample: Scan | None = None
    ) -> Tensor:
        """Return ``(channel, *spatial)`` in float32. ``source`` is used in errors; ``size`` overrides the plan.

        If ``scan`` is a region of a larger image, ``sample`` provides that image's intensity statistics.
        """
        plan = self.plan
        if plan.architecture == "external":
            raise UserError(f"{source}: an external bundle reads whole files, so it cannot process a slide in blocks.")
        if plan.task == "classification":
            resized = resize_to_uint8(scan.pixels, plan.channels, plan.patch, source, plan.white_level)
            return normalize_uint8(torch.from_numpy(resized), plan)
        pixels = to_canonical(self._convert_channels(scan, source), apply_nrrd_orientation(scan, plan))
        self._check_pixel_size(scan, source)
        size = size or tuple(np.maximum(np.round(self.get_zoom(scan) * pixels.shape[1:]), 1).astype(int).tolist())
        if np.prod(size, dtype=float) > (MAX_PIXELS if len(size) == 2 else MAX_VOXELS):
            raise UserError(f"{source}: has size {size} at the model's resolution. Check its spacing or --pixel_size.")
        image = torch.from_numpy(pixels.astype(np.float32, order="C"))
        for channel, clip_range in zip(image, plan.get_clip_ranges(), strict=True):
            if clip_range:
                channel.clamp_(*clip_range)
        image = resize(image[None], size)[0]
        references = image if sample is None else torch.tensor(self._convert_channels(sample, source) * np.float32(1))
        self._rescale_channels(image, scan, references)
        channel_shape = (-1, *[1] * len(size))
        return (image - torch.tensor(plan.mean).view(channel_shape)) / torch.tensor(plan.std).view(channel_shape)


class LoadScand(MapTransform):
    """Reads a path, or one path for each channel or DICOM slice, into a :class:`Scan`. A ``Scan`` passes through.

    The paths are stored under ``<key>_paths``, and the first under ``<key>_source``, for error messages.
    ``<key>_volume_index`` may select one echo or time point of DICOM files.
    """

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(result):
            value = result[key]
            if not isinstance(value, Scan):
                paths = [Path(value)] if isinstance(value, str | Path) else [Path(path) for path in value]
                result[key] = read_scan(paths, result.get(f"{key}_volume_index"))
                result[f"{key}_source"] = paths[0]
                result[f"{key}_paths"] = paths
        return result


def _convert_to_scan(image: Any, source: object) -> Scan:
    if isinstance(image, Scan):
        return image
    pixels = convert_to_numpy(image)
    if pixels.ndim == 3:
        return validate_scan(Scan(pixels), source)
    if pixels.ndim != 4 or not isinstance(image, MetaTensor):
        raise UserError(
            f"{source}: has shape {pixels.shape}, but must be (channel, height, width), "
            "or a (channel, i, j, k) MetaTensor with an affine."
        )
    affine = image.affine.double().numpy()
    return validate_scan(Scan(pixels, affine, tuple(voxel_sizes(affine).tolist())), source)


class Preprocessd(MapTransform):
    """Dictionary wrapper of :class:`Preprocess`, for a :class:`Scan` or a ``(channel, *spatial)`` array.

    It stores the original under ``<key>_scan`` and its pixel size under ``<key>_spacing``, from which
    :class:`EvidentialActivationsd` restores the original geometry.

    Args:
        keys: keys of the images.
        plan: the model's plan.
        pixel_size: pixel size of 2D images in micrometres. It overrides the files' metadata.
        allow_missing_keys: whether a key may be absent.
    """

    def __init__(
        self,
        keys: KeysCollection,
        plan: PlanLike,
        pixel_size: float | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.preprocess = Preprocess(plan=plan, pixel_size=pixel_size)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(result):
            source = result.get(f"{key}_source", key)
            scan = resolve_undeclared_axis(_convert_to_scan(result[key], source), len(self.preprocess.plan.patch))
            result[key] = self.preprocess(scan, source)
            result[f"{key}_scan"] = scan
            result[f"{key}_spacing"] = self.preprocess.get_spacing(scan)
            # MONAI Label writes its result with this geometry.
            result.setdefault(f"{key}_meta_dict", {"spatial_shape": scan.shape, "original_affine": scan.affine})
        return result
