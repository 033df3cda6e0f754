"""Settings for a process that runs nothing but evseg."""

from __future__ import annotations

import ctypes
import gc
import logging
import platform
import sys
from functools import cache
from types import TracebackType

from evseg.utils.errors import format_user_error
from evseg.utils.logging import configure_console_logging

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def configure_malloc() -> None:
    """Make glibc reuse freed blocks. By default each step page-faults on all activations, which can double its time."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**29)


@cache
def configure_cli_process() -> None:
    """Configure logging, the allocator and the garbage collector."""
    for name in ("monai.bundle.scripts", "monai.bundle.workflows", "monai.transforms.transform"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    configure_console_logging()
    configure_malloc()
    gc.freeze()  # otherwise each full collection, and the exit, traverses everything that MONAI has imported


def is_monai_command_line() -> bool:
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return spec is not None and spec.name == "monai.bundle.__main__"


def print_user_error(error_type: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    """A ``sys.excepthook`` that prints a user error without its traceback."""
    if (message := format_user_error(error)) is None:
        sys.__excepthook__(error_type, error, traceback)
    else:
        print(message, file=sys.stderr)


def get_raw_argument(option: str) -> str | None:
    """Return an option's text on MONAI's command line, which parses a path such as ``2024_01`` as a number."""
    raw_value = None
    for argument, next_argument in zip(sys.argv, [*sys.argv[1:], None], strict=True):
        name, separator, value = argument.partition("=")
        if name.startswith("--") and name[2:].replace("-", "_") == option:
            raw_value = value if separator else next_argument
    return raw_value if is_monai_command_line() else None
