"""Proposes ``image_pattern`` and ``label_pattern`` for a dataset in an unknown layout."""

from __future__ import annotations

import math
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import takewhile
from pathlib import Path

import numpy as np

from evseg.data.patterns import FilePattern, find_pattern_cases, find_split
from evseg.io.paths import get_stem, get_suffix
from evseg.io.reader import read_file
from evseg.utils.errors import UserError

LABEL_WORD_PATTERN = re.compile(r"label|manual|truth|anno|seg|expert|rater|(?<![a-z])gt(?![a-z])", re.IGNORECASE)

_ROI_WORD_PATTERN = re.compile(r"mask|fov|roi", re.IGNORECASE)
_TOKEN_PATTERN = re.compile(r"[^\W_]+|.")
_SAMPLE_COUNT = 3
_RELATED_FILE_COUNT = 6
_MIN_VALUE_COUNT_RATIO = 3
"""An image has at least this many times as many distinct values as its mask."""


def _split_words(path: Path) -> set[str]:
    return set(re.findall(r"[^\W_]+", path.with_name(get_stem(path)).as_posix()))


def _count_values(path: Path) -> int:
    with suppress(UserError):
        return len(np.unique(read_file(path).pixels))
    return 0


def _create_name_patterns(first: Path, second: Path) -> tuple[str, str]:
    """Replace the longest common run of words in two stems with ``*``."""
    first_tokens, second_tokens = (_TOKEN_PATTERN.findall(get_stem(path)) for path in (first, second))
    matcher = SequenceMatcher(None, first_tokens, second_tokens, autojunk=False)
    first_start, second_start, size = matcher.find_longest_match()
    common_tokens = first_tokens[first_start : first_start + size]
    word_indices = [index for index, token in enumerate(common_tokens) if token.isalnum()]
    patterns = []
    for path, tokens, start in ((first, first_tokens, first_start), (second, second_tokens, second_start)):
        if word_indices:
            # A later word that repeats a directory, as in training/21_training.tif, varies with that directory.
            tail = ["*" if token in path.parts[:-1] else token for token in tokens[start + word_indices[-1] + 1 :]]
            tokens = [*tokens[: start + word_indices[0]], "*", *tail]
        patterns.append("".join(tokens))
    if first.parent == second.parent or not word_indices:
        return patterns[0] + get_suffix(first), patterns[1] + get_suffix(second)
    return patterns[0], patterns[1]


def _count_leading_matches(first: Sequence[str], second: Sequence[str]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


def _create_patterns(image: Path, label: Path) -> tuple[str, str]:
    """Return the patterns of two relative paths, with a wildcard for each directory that they share."""
    image_directories, label_directories = image.parts[:-1], label.parts[:-1]
    leading_count = _count_leading_matches(image_directories, label_directories)
    remainders = (image_directories[leading_count:], label_directories[leading_count:])
    trailing_count = _count_leading_matches(remainders[0][::-1], remainders[1][::-1])
    image_pattern, label_pattern = (
        "/".join(
            ["*"] * leading_count + [*remainder[: len(remainder) - trailing_count]] + ["*"] * trailing_count + [name]
        )
        for remainder, name in zip(remainders, _create_name_patterns(image, label), strict=True)
    )
    return image_pattern, label_pattern


def _list_candidates(root: Path, paths: Sequence[Path]) -> list[tuple[str, str]]:
    """Return patterns for some sample files and the files that share their rarest words."""
    words = {path: _split_words(path.relative_to(root)) for path in paths}
    frequencies = Counter(word for path_words in words.values() for word in path_words)
    candidates = []
    for sample in paths[:: math.ceil(len(paths) / _SAMPLE_COUNT)]:
        split = find_split(sample, root)
        similarities = {
            path: sum(frequencies[word] ** -2 for word in sorted(words[sample] & words[path]))
            for path in paths
            if find_split(path, root) == split
        }
        related = sorted(similarities, key=similarities.__getitem__, reverse=True)[:_RELATED_FILE_COUNT]
        value_counts = {path: _count_values(path) for path in related}
        for label in related:
            images = [path for path in related if value_counts[path] > _MIN_VALUE_COUNT_RATIO * value_counts[label]]
            if images:
                candidates.append(_create_patterns(images[0].relative_to(root), label.relative_to(root)))
    return [patterns for patterns in dict.fromkeys(candidates) if "*" in patterns[0]]


def _create_roi_pattern(root: Path, image_pattern: str, image: Path, roi: Path) -> str:
    """Return the pattern of ``roi`` whose wildcards match the same text as those of ``image_pattern``."""
    remainder = roi.relative_to(root).with_name(get_stem(roi)).as_posix()
    pattern = ""
    for text in FilePattern("image_pattern", image_pattern, root).match(image) or ():
        parts = re.split(rf"(?<![^\W_]){re.escape(text)}(?![^\W_])", remainder, maxsplit=1)
        if len(parts) == 2:
            pattern += parts[0] + "*"
            remainder = parts[1]
    return pattern + remainder


def _format_option(name: str, pattern: str) -> str:
    """A leading ``./`` keeps MONAI and argparse from interpreting the first character."""
    return f"--{name} {shlex.quote(f'./{pattern}' if pattern.startswith(tuple('$@%-')) else pattern)}"


def propose_patterns(root: Path, paths: Sequence[Path], min_pair_count: int = 1) -> list[str]:
    """Return a line with the options for each way to form at least ``min_pair_count`` pairs from ``paths``."""
    pairs_by_patterns = {}
    for patterns in _list_candidates(root, paths) if paths else ():
        with suppress(UserError):
            cases = find_pattern_cases(root, paths, *patterns)
            pairs_by_patterns[patterns] = [
                (case.images[0], case.label) for case in cases if case.label and not case.problem
            ]

    lines: list[str] = []
    roi_patterns = []
    proposed_labels: set[Path] = set()
    largest_count = max(map(len, pairs_by_patterns.values()), default=0)
    ranked = sorted(
        pairs_by_patterns.items(), key=lambda item: (not LABEL_WORD_PATTERN.search(item[0][1]), -len(item[1]), item[0])
    )
    for (image_pattern, label_pattern), pairs in ranked:
        labels = {label for _, label in pairs}
        if len(labels - proposed_labels) < max(min_pair_count, largest_count / 3):
            continue
        if lines and _ROI_WORD_PATTERN.search(label_pattern) and not LABEL_WORD_PATTERN.search(label_pattern):
            roi_patterns.append(_create_roi_pattern(root, ranked[0][0][0], *pairs[0]))
        proposed_labels |= labels
        example = " with ".join(path.relative_to(root).as_posix() for path in pairs[0])
        options = f"{_format_option('image_pattern', image_pattern)} {_format_option('label_pattern', label_pattern)}"
        lines.append(f"For {len(pairs)} pairs such as {example}, use: {options}")
    return lines + [
        f"If {pattern} marks the region to analyse, add: {_format_option('roi_pattern', pattern)}"
        for pattern in roi_patterns[:1]
    ]
