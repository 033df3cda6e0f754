"""Input and output conversion for the dictionary transforms that accept arrays, tensors and MetaTensors."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from monai.config import NdarrayOrTensor
from monai.utils import convert_to_dst_type
from numpy.typing import NDArray
from torch import Tensor

from evseg.utils.errors import UserError


def describe_entry(data: Mapping[Hashable, Any], key: Hashable) -> str:
    """Identify ``data[key]`` in an error message, with its file name if ``LoadImaged`` recorded one."""
    file_name = getattr(data[key], "meta", {}).get("filename_or_obj")
    return f"data[{key!r}] ({file_name})" if file_name else f"data[{key!r}]"


def get_channel_first_array(data: Mapping[Hashable, Any], key: Hashable) -> NDArray[Any]:
    """Return ``data[key]`` as a ``(channel, *spatial)`` NumPy array, which may share its memory."""
    value = data[key]
    if not isinstance(value, np.ndarray | Tensor):
        raise UserError(
            f"data[{key!r}] has type {type(value).__name__}; expected an array or a tensor. Apply LoadImaged first."
        )
    if value.ndim not in (3, 4):
        raise UserError(
            f"{describe_entry(data, key)}: has shape {tuple(value.shape)}; expected (channel, *spatial) with 2 or 3 "
            "spatial axes. Apply EnsureChannelFirstd first."
        )
    return value.detach().cpu().numpy() if isinstance(value, Tensor) else value


def convert_like(array: NDArray[Any], reference: NdarrayOrTensor) -> NdarrayOrTensor:
    """Return ``array`` with the container type, the device and a copy of the metadata of ``reference``."""
    return convert_to_dst_type(array, reference, dtype=array.dtype)[0]
