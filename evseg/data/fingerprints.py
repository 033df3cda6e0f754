"""Fingerprints identify an image by its pixels, regardless of its file name and lossless format."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evseg.data.cases import Case, read_case_scan
from evseg.data.decode_cache import get_file_versions
from evseg.io.geometry import to_canonical
from evseg.io.scan import Scan, resolve_undeclared_axis
from evseg.utils.errors import UserError
from evseg.utils.parallel import map_with_errors

DIGEST_LENGTH = 16
_WIDENING_FACTOR = 257


class Fingerprints(NamedTuple):
    """The attributes of :class:`Case` with these names."""

    fingerprint: str
    normalized_fingerprint: str | None
    rgb_fingerprint: str | None

    def get_image_key(self) -> str:
        """Return a value that all copies of the image share."""
        return self.normalized_fingerprint or self.fingerprint


_cache: dict[tuple[Any, ...], Fingerprints] = {}


def hash_arrays(arrays: Iterable[NDArray[Any]]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()[:DIGEST_LENGTH]


def _hash_pixels(pixels: NDArray[Any]) -> str:
    return hash_arrays(plane.astype(np.float32) for plane in chain.from_iterable(pixels))


def _hash_scan(scan: Scan) -> Fingerprints:
    """The normal form has one channel if the image is grey, 8 bits if it was widened to 16, and RAS orientation."""
    pixels = scan.pixels
    fingerprint = _hash_pixels(pixels)
    normalized = to_canonical(pixels, scan)
    is_grey = pixels.ndim == 3 and len(pixels) in (1, 3) and bool((pixels[1:] == pixels[:1]).all())
    if is_grey:
        normalized = normalized[:1]
    if pixels.dtype == np.uint16 and pixels.ndim == 3 and not (normalized % _WIDENING_FACTOR).any():
        normalized = normalized // _WIDENING_FACTOR
    is_already_normalized = (
        normalized.__array_interface__ == pixels.__array_interface__
    )  # it is a view of the same elements
    normalized_fingerprint = fingerprint if is_already_normalized else _hash_pixels(normalized)
    return Fingerprints(
        fingerprint,
        None if normalized_fingerprint == fingerprint else normalized_fingerprint,
        _hash_pixels(np.broadcast_to(normalized, (3, *normalized.shape[1:]))) if is_grey else None,
    )


def compute_fingerprints(case: Case, scan: Scan | None = None) -> Fingerprints:
    """Return the fingerprints of a case's image. Pass its ``scan`` if that is already decoded."""
    key = (get_file_versions(case.images), case.volume_index, case.box)
    if key not in _cache:
        _cache[key] = _hash_scan(resolve_undeclared_axis(scan or read_case_scan(case), 2))
    return _cache[key]


def add_fingerprints(cases: Sequence[Case]) -> list[Case]:
    """Return the cases with their fingerprints. An unreadable case gets its paths, and fails when it is loaded."""
    if all(case.fingerprint for case in cases):
        return list(cases)
    return [
        replace(case, fingerprint=str(case.images))
        if isinstance(result, UserError)
        else replace(case, **result._asdict())
        for case, result in map_with_errors(compute_fingerprints, cases)
    ]
