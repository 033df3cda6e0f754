"""Keeps users' text literal in a config, where MONAI rewrites ``#`` and evaluates a leading ``$``, ``@`` or ``%``."""

from __future__ import annotations

import re

_FULL_WIDTH_OFFSET = 0xFEE0
"""The code point offset from an ASCII character to its full-width form."""
_SYNTAX_PATTERN = re.compile(r"^[$@%]|#|[@%](?=::)")
_ESCAPED_PATTERN = re.compile("^[\uff04\uff20\uff05]|\uff03|[\uff20\uff05](?=::)")


def escape_config_text(text: str) -> str:
    """Replace each character that MONAI's parser would interpret with its full-width form."""
    return _SYNTAX_PATTERN.sub(lambda match: chr(ord(match[0]) + _FULL_WIDTH_OFFSET), text)


def unescape_config_text(text: str) -> str:
    """Invert :func:`escape_config_text`."""
    return _ESCAPED_PATTERN.sub(lambda match: chr(ord(match[0]) - _FULL_WIDTH_OFFSET), text)


def restore_config_text(text: str) -> str:
    """Undo MONAI's replacement of ``#`` with ``::`` in a string that was not escaped."""
    return text.replace("::", "#")
