"""Readers for TIFF images and stacks, and for the 2D formats that Pillow decodes."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image, ImageOps
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from evseg.io.paths import TIFF_SUFFIXES, get_suffix
from evseg.io.scan import (
    MAX_PIXELS,
    Scan,
    check_size,
    composite_on_white,
    create_stack_scan,
    get_white_level,
)
from evseg.io.tiff import DECLARE_AXES_ADVICE, UNDECLARED_AXES, list_scenes, read_planes, read_tiff_spacing
from evseg.utils.errors import UserError

_SUPPORTED_PILLOW_MODES = ("L", "LA", "RGB", "RGBA", "I", "I;16", "I;16B", "F")
_MAX_UNDECLARED_CHANNELS = 4
"""Up to this length, an image's undeclared axis is read as channels unless a mask or a model requires a volume."""
_FIRST_TRANSPOSED_ORIENTATION = 5
_FLIPPED_AXES_BY_ORIENTATION = {2: (-1,), 3: (-2, -1), 4: (-2,), 6: (-1,), 7: (-2, -1), 8: (-2,)}
"""The axes to flip for each value of the Orientation tag, after any transposition."""


def read_image(path: Path, *, is_mask: bool = False) -> Scan:
    """Read an image or a stack, upright. If ``is_mask``, a palette is kept and transparency becomes 0."""
    if get_suffix(path) in TIFF_SUFFIXES:
        return _read_tiff(path, is_mask)
    return _read_with_pillow(path, is_mask)


def remove_alpha(pixels: NDArray[Any], is_mask: bool) -> NDArray[Any]:
    """Remove the last channel, alpha. Transparent pixels become 0 in a mask and white in an image."""
    return _flatten_mask_layer(pixels[:-1], pixels[-1]) if is_mask else composite_on_white(pixels)


def _flatten_mask_layer(color: NDArray[Any], alpha: NDArray[Any]) -> NDArray[Any]:
    """Black strokes on a transparent background become white, so that they differ from the background."""
    is_drawn = alpha > 0
    if is_drawn.all() or not is_drawn.any():
        return color * is_drawn
    white = get_white_level(alpha)
    strokes = color[:, is_drawn]
    is_black = is_drawn & ~color.any(0)
    if (strokes == strokes[:, :1]).all():  # one color, so the opacity holds the anti-aliasing
        return (np.where(is_black, white, color) * (alpha / alpha.max())).round().astype(color.dtype)
    if is_black.any() and ((strokes == white).all(0).any() or is_black.sum() > (~is_drawn).sum()):
        raise ValueError(
            "the background is ambiguous: the mask has both black (0, 0, 0) and transparent (alpha 0) pixels"
        )
    return np.where(is_black, white, color * is_drawn).astype(color.dtype)


def has_alpha(page: tifffile.TiffPage, planes: NDArray[Any], is_mask: bool) -> bool:
    """Return whether the last channel is opacity. Writers also tag a fourth channel of measurements as alpha."""
    is_rgba = page.photometric == PHOTOMETRIC.RGB and len(planes) == 4
    if not page.extrasamples or (page.extrasamples[-1] == EXTRASAMPLE.UNSPECIFIED and not is_rgba):
        return False
    alpha = planes[-1]
    if is_mask or alpha.min() == alpha.max() > 0:
        return True
    opaque_count = np.count_nonzero(alpha == get_white_level(alpha))
    if page.software.startswith("tifffile"):  # it sets the tag from the array's shape alone
        return bool(opaque_count > np.count_nonzero(alpha) / 2)
    return bool(opaque_count > 0 or not alpha.any())


def _read_tiff(path: Path, is_mask: bool) -> Scan:
    with tifffile.TiffFile(path) as tiff:
        scene = list_scenes(tiff)[0]
        page = scene[0].keyframe
        orientation = page.tags.valueof("Orientation", 1)
        is_transposed = orientation >= _FIRST_TRANSPOSED_ORIENTATION
        spacing_axes = "XY" if is_transposed else "YX"
        is_single_page = len(scene) == 1 and scene[0].size == page.size
        if is_single_page and page.photometric not in (PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK):
            check_size(path, (page.imagelength, page.imagewidth), MAX_PIXELS)
            return replace(_read_with_pillow(path, is_mask), spacing=read_tiff_spacing(tiff, spacing_axes))

        planes, axes = read_planes(path, scene)
        if is_transposed:
            planes = planes.swapaxes(-2, -1)
        planes = np.flip(planes, _FLIPPED_AXES_BY_ORIENTATION.get(orientation, ()))
        # By default, tifffile stores any array of shape (3 or 4, height, width) as planar RGB.
        is_default_planar = scene[0].kind == "shaped" and scene[0].axes == "SYX" and "axes" not in page.description
        if is_default_planar and is_mask and (planes[:3] != planes[:1]).any():
            raise UserError(f"{path}: its {len(planes)} planes could be channels or slices. {DECLARE_AXES_ADVICE}")
        if "S" in axes and has_alpha(page, planes, is_mask):
            planes = remove_alpha(planes, is_mask)
        if planes.shape[1] == 1:
            spacing = read_tiff_spacing(tiff, spacing_axes)
            return Scan(planes[:, 0], spacing=spacing, has_undeclared_axis=is_default_planar and not is_mask)
        scan = create_stack_scan(planes, read_tiff_spacing(tiff, spacing_axes[::-1] + "Z"))
        if is_mask or axes not in UNDECLARED_AXES:
            return scan
        if planes.shape[1] <= _MAX_UNDECLARED_CHANNELS:
            return Scan(planes[0], spacing=read_tiff_spacing(tiff, spacing_axes), has_undeclared_axis=True)
        return replace(scan, has_undeclared_axis=True)


def _decode_high_bit_depth(path: Path, file: Any) -> NDArray[Any] | None:
    """Decode the files that Pillow would reduce to 8 bits or rescale, which makes a 12-bit image nearly black."""
    if file.format == "JPEG2000" and file.mode in ("RGB", "RGBA", "I;16"):
        return imagecodecs.jpeg2k_decode(path.read_bytes())
    if file.format == "PNG" and file.tile[0].args == "RGB;16B":
        return imagecodecs.png_decode(path.read_bytes())
    if file.format == "PPM" and file.tile[0].codec_name == "ppm" and file.tile[0].args[-1] > 255:
        shape = (file.height, file.width, len(file.getbands()))
        return np.fromfile(path, ">u2", int(np.prod(shape)), offset=file.tile[0].offset).reshape(shape)
    return None


def _read_with_pillow(path: Path, is_mask: bool) -> Scan:
    with Image.open(path) as file:
        check_size(path, file.size, MAX_PIXELS)
        if file.format in ("GIF", "PNG", "WEBP") and getattr(file, "is_animated", False):
            raise UserError(f"{path}: is an animation. Save each frame as a file, or the frames as a TIFF stack.")
        array = _decode_high_bit_depth(path, file)
        image = ImageOps.exif_transpose(file)
        if is_mask and "transparency" in image.info and image.mode in ("P", "L", "RGB"):
            rgba = np.array(image.convert("RGBA"))
            if rgba[rgba[..., -1] == 0].any():  # the transparent background is not black
                image = Image.fromarray(rgba)
        if is_mask and image.mode == "P":
            palette = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
            return Scan(np.array(image)[None], palette=palette)
        if image.mode not in _SUPPORTED_PILLOW_MODES:
            image = image.convert("L" if image.mode == "1" else "RGBA")
        if array is None or image.size != file.size:
            array = np.array(image)
        pixels = np.moveaxis(np.atleast_3d(array), -1, 0)
        if image.mode.endswith("A"):
            pixels = remove_alpha(pixels, is_mask)
        return Scan(pixels)
