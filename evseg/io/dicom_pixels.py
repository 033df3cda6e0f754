"""Decodes DICOM frames to the modality's units. This module is also a decoder plugin for pydicom.

pydicom's own plugins for lossless and 12-bit JPEG need a GPL library, so imagecodecs decodes those.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evseg.io.dicom import Frame, read_dataset
from evseg.io.scan import wrap_read_errors

_PLUGIN_NAME = "evseg"
DECODER_DEPENDENCIES = {f"1.2.840.10008.1.2.4.{number}": ("imagecodecs",) for number in (51, 57, 70)}
"""JPEG Extended and both JPEG Lossless transfer syntaxes. pydicom's plugin interface requires this name."""
_plugin_lock = threading.Lock()


def is_available(uid: str) -> bool:
    """Part of pydicom's plugin interface."""
    return uid in DECODER_DEPENDENCIES


def decode_jpeg_frame(encoded: bytes, runner: Any) -> bytes:
    """Return a frame's samples without colour conversion, which pydicom applies."""
    import imagecodecs

    color_space = "RGB" if runner.samples_per_pixel == 3 else None
    samples = imagecodecs.jpeg_decode(encoded, colorspace=color_space, outcolorspace=color_space)
    runner.set_option("planar_configuration", 0)
    return samples.astype(f"<u{runner.bits_allocated // 8}").tobytes()


def _select_plugin(transfer_syntax: str) -> str:
    from pydicom.pixels import get_decoder

    if not is_available(transfer_syntax):
        return ""
    with _plugin_lock, suppress(ValueError):  # it is already registered
        get_decoder(transfer_syntax).add_plugin(_PLUGIN_NAME, (__name__, decode_jpeg_frame.__name__))
    return _PLUGIN_NAME


def _convert_stored_values(stored: NDArray[Any], dataset: Any, frame: Frame) -> NDArray[Any]:
    from pydicom.pixels import apply_color_lut, apply_modality_lut

    photometric = dataset.PhotometricInterpretation
    if photometric == "PALETTE COLOR":
        colors = apply_color_lut(stored, dataset)[..., :3]
        return (colors >> 8 if colors.max() > np.iinfo(np.uint8).max else colors).astype(np.uint8)
    if stored.ndim == 3:
        return stored
    bit_depth = dataset.get("BitsStored", 0)
    is_inverted = photometric == "MONOCHROME1" and dataset.get("Modality") != "CT"
    if dataset.get("ModalityLUTSequence"):
        stored = apply_modality_lut(stored, dataset)
        bit_depth = dataset.ModalityLUTSequence[0].LUTDescriptor[2]
    if is_inverted:
        stored = ~stored if stored.dtype.kind == "i" else 2**bit_depth - 1 - stored
    slope, intercept = frame.rescale
    return stored if (slope, intercept) == (1, 0) else stored.astype(np.float32) * slope + intercept


def decode_frames(frames: Sequence[Frame]) -> Iterator[NDArray[Any]]:
    """Yield ``(channel, row, column)`` for each of ``frames``, which are in one file. Bright means a high value.

    The modality's rescaling is applied. Display windows and RealWorldValueMappingSequence are not.
    """
    from pydicom.pixels import pixel_array
    from pydicom.uid import UID, ExplicitVRBigEndian, ExplicitVRLittleEndian, ImplicitVRLittleEndian

    path = frames[0].path
    dataset = read_dataset(path, with_pixels=True)
    with wrap_read_errors(path):
        is_implicit, is_little_endian = dataset.original_encoding
        explicit_syntax = ExplicitVRLittleEndian if is_little_endian else ExplicitVRBigEndian
        dataset.file_meta.setdefault("TransferSyntaxUID", ImplicitVRLittleEndian if is_implicit else explicit_syntax)
        plugin = _select_plugin(UID(dataset.file_meta.TransferSyntaxUID))
        for frame in frames:
            stored = pixel_array(dataset, index=frame.index, decoding_plugin=plugin)
            yield np.moveaxis(np.atleast_3d(_convert_stored_values(stored, dataset, frame)), -1, 0)
