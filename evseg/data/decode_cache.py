"""Keeps decoded files from the fingerprints, the statistics and the plan until the dataset has preprocessed them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

from evseg.io.scan import Scan
from evseg.utils.errors import UserError

_MAX_BYTES = 2**30


def get_file_versions(paths: Sequence[Path]) -> tuple[tuple[Path, int, int], ...]:
    """Return a key that changes if one of the files is modified."""
    try:
        return tuple((path, (status := path.stat()).st_mtime_ns, status.st_size) for path in paths)
    except OSError as error:
        raise UserError(f"{paths[0]}: cannot be read ({error.strerror}).") from error


class DecodeCache:
    """It never evicts: each pass reads all files in order, so an evicted file would always be the next one needed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        self._scans: dict[Hashable, Scan] = {}
        self._byte_count = 0

    def read_scan(self, paths: Sequence[Path], options: Hashable, decode: Callable[[], Scan]) -> Scan:
        """Return ``decode()``, which depends only on the files and on ``options``. Do not modify its pixels."""
        if not all(path.is_file() for path in paths):
            return decode()
        key = (get_file_versions(paths), options)
        scan = self._scans.get(key) or decode()
        with self._lock:
            if key not in self._scans and self._byte_count + scan.pixels.nbytes <= _MAX_BYTES:
                self._scans[key] = scan
                self._byte_count += scan.pixels.nbytes
        return scan


decode_cache = DecodeCache()
