"""Mask decoding as a MONAI dictionary transform."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from monai.config import KeysCollection
from monai.transforms import MapTransform
from numpy.typing import NDArray

from evseg.io.images import remove_alpha
from evseg.io.mask_values import pack_rgb
from evseg.io.masks import MASK_KINDS, decode_mask, to_mask_values
from evseg.io.scan import Scan, validate_scan, wrap_read_errors
from evseg.plan import MaskEncoding
from evseg.transforms.arrays import convert_like, describe_entry, get_channel_first_array
from evseg.transforms.instances import label_components
from evseg.utils.errors import UserError, check_choice

MaskValue = int | Sequence[int]
"""A scalar mask value, or an 8-bit ``(red, green, blue)`` color."""


class DecodeMaskd(MapTransform):
    """Converts ``(channel, *spatial)`` masks to ``(1, *spatial)`` float32 class indices, keeping type and metadata.

    By default every positive value becomes class 1, and anti-aliased or JPEG edges are thresholded. That decodes
    {0, 1}, {0, 255}, 1-bit, palette, RGB, RGBA and instance masks alike. One mask does not determine the classes of
    a dataset, so **a multi-class mask requires** ``values``.

    Args:
        keys: the keys of the masks.
        kind: ``instances`` (each positive value is a foreground object), ``binary`` (threshold at half the maximum)
            or ``classes``. The default is ``classes`` if ``values`` is specified, else ``instances``.
        values: the mask value or RGB color of each class, background first. Any other value is an error.
        ignore_value: a mask value or RGB color that is converted to ``IGNORE_INDEX`` (-1).
        instances_key: if specified, the key for ``(1, *spatial)`` consecutive instance ids: the mask's own
            instances, or else the connected components of each class. It requires a single key in ``keys``.
        allow_missing_keys: whether to skip keys that are not in the data.
    """

    def __init__(
        self,
        keys: KeysCollection,
        *,
        kind: str | None = None,
        values: Sequence[MaskValue] | None = None,
        ignore_value: MaskValue | None = None,
        instances_key: Hashable | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        if kind is None:
            kind = "instances" if values is None else "classes"
        check_choice("kind", kind, MASK_KINDS)
        if (kind == "classes") != (values is not None):
            raise UserError(f"values must be specified if and only if kind='classes'; got {kind=}, {values=}.")
        if instances_key is not None and len(self.keys) > 1:
            raise UserError(f"instances_key={instances_key!r} requires a single key; got keys={keys!r}.")

        class_values = [0, 1] if values is None else [_parse_mask_value(value, "values") for value in values]
        if len(class_values) < 2 or len(set(class_values)) < len(class_values):
            raise UserError(f"values must have at least two entries and no duplicates; got {values}.")
        ignore = None if ignore_value is None else _parse_mask_value(ignore_value, "ignore_value")
        self.encoding = MaskEncoding.model_validate({"kind": kind, "values": class_values, "ignore": ignore})
        self.instances_key = instances_key

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        output = dict(data)
        for key in self.key_iterator(data):
            source = describe_entry(data, key)
            values = _extract_mask_values(get_channel_first_array(data, key), source)
            classes, instances = decode_mask(values, self.encoding, source)
            output[key] = convert_like(classes[None].astype(np.float32), data[key])
            if self.instances_key is not None:
                instance_ids = label_components(classes) if instances is None else instances
                output[self.instances_key] = convert_like(instance_ids[None].astype(np.float32), data[key])
        return output


def _parse_mask_value(value: MaskValue, parameter: str) -> int:
    array = np.asarray(value)
    if array.dtype.kind not in "iu" or array.shape not in ((), (3,)):
        raise UserError(f"{parameter}: expected an integer or three RGB integers; got {value!r}.")
    return int(pack_rgb(array) if array.ndim else array)


def _extract_mask_values(pixels: NDArray[Any], source: str) -> NDArray[np.int32]:
    """Reduce ``(channel, *spatial)`` pixels to ``(*spatial)`` integers, as ``read_mask`` does for a file."""
    pixels = validate_scan(Scan(pixels), source).pixels
    if len(pixels) > 1 and (pixels.sum(0) == 1).all():
        raise UserError(f"{source}: is one-hot with shape {pixels.shape}. Convert it with AsDiscreted(argmax=True).")
    if pixels.ndim == 3 and len(pixels) in (2, 4):
        with wrap_read_errors(Path(source)):
            pixels = remove_alpha(pixels, is_mask=True)
    return to_mask_values(pixels, source)[0]
