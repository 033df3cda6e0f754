"""Pairs images with masks by file name patterns."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from evseg.data.cases import SPLIT_NAMES, Case, create_paired_case
from evseg.io.paths import DICOM_SUFFIXES, SCAN_SUFFIXES, SLIDE_SUFFIXES, get_stem, get_suffix
from evseg.utils.config_text import restore_config_text
from evseg.utils.errors import UserError

CHANNEL_SUFFIX_PATTERN = re.compile(r"_\d{4}$")

_SUFFIXES = (*SCAN_SUFFIXES, *SLIDE_SUFFIXES, *DICOM_SUFFIXES, ".geojson")
_WILDCARD_EXPRESSIONS = {"**/": "((?:[^/]+/)*)", "*": "([^/]*)"}
_WILDCARD_PATTERN = re.compile(r"(\*\*/|\*)")


class FilePattern:
    """A path relative to ``root``, in which ``*`` matches within one name and ``**/`` matches any directories.

    Matching ignores case. A pattern without a supported suffix matches every suffix.
    """

    def __init__(self, option: str, text: str, root: Path) -> None:
        self.option = option
        self.text = restore_config_text(text)
        self.root = root
        relative_text = unicodedata.normalize("NFC", self.text).replace("\\", "/").removeprefix("./")
        for prefix in (root.absolute(), root.resolve()):
            relative_text = relative_text.removeprefix(f"{prefix.as_posix()}/")
        if "*" not in relative_text and (root / relative_text).is_dir():
            relative_text = f"{relative_text.rstrip('/')}/*"
        self._has_suffix = get_suffix(Path(relative_text)) in _SUFFIXES
        tokens = _WILDCARD_PATTERN.split(relative_text.removesuffix(".*"))
        expression = "".join(_WILDCARD_EXPRESSIONS.get(token) or re.escape(token) for token in tokens)
        self._expression = re.compile(expression, re.IGNORECASE)
        self.wildcard_count = self._expression.groups

    def match(self, path: Path) -> tuple[str, ...] | None:
        """Return the text of each wildcard, or None if ``path`` does not match."""
        relative_path = path.relative_to(self.root)
        if not self._has_suffix:
            relative_path = relative_path.with_name(get_stem(path))
        match = self._expression.fullmatch(unicodedata.normalize("NFC", relative_path.as_posix()))
        return match.groups() if match else None

    def create_no_match_error(self, paths: Sequence[Path]) -> UserError:
        example = f", such as {paths[0].relative_to(self.root).as_posix()}" if paths else ""
        return UserError(f"{self.option}={self.text!r} matches no file. Use paths relative to {self.root}{example}.")


def find_split(path: Path, root: Path) -> str | None:
    """Return the split that the first word of one of the directories under ``root`` names, as in ``Train Folder``."""
    first_words = (re.split(r"[\W_]", name.lower())[0] for name in path.relative_to(root).parts[:-1])
    return next((SPLIT_NAMES[word] for word in first_words if word in SPLIT_NAMES), None)


def _group_files(
    paths: Sequence[Path], patterns: Sequence[FilePattern], annotation_paths: Sequence[Path]
) -> list[dict[tuple[str, ...], list[Path]]]:
    """Return each pattern's files, by the text of the leading wildcards that all patterns have.

    A file that several patterns match belongs to the one whose wildcards cover the least text.
    """
    key_length = min(pattern.wildcard_count for pattern in patterns)
    groups: list[dict[tuple[str, ...], list[Path]]] = [defaultdict(list) for _ in patterns]
    for path in paths:
        matches = {index: texts for index, pattern in enumerate(patterns) if (texts := pattern.match(path)) is not None}
        if matches:
            index = min(matches, key=lambda index: len("".join(matches[index])))
            groups[index][matches[index][:key_length]].append(path)
    for path in annotation_paths:  # only label_pattern may select them
        if (texts := patterns[1].match(path)) is not None:
            groups[1][texts[:key_length]].append(path)
    for pattern, files in zip(patterns, groups, strict=True):
        if not files:
            raise pattern.create_no_match_error(paths)
    return groups


def find_pattern_cases(
    root: Path,
    paths: Sequence[Path],
    image_pattern: str,
    label_pattern: str,
    roi_pattern: str | None = None,
    annotation_paths: Sequence[Path] = (),
) -> list[Case]:
    """Return a case for each image and mask among ``paths`` whose wildcards match the same text."""
    texts = {"image_pattern": image_pattern, "label_pattern": label_pattern, "roi_pattern": roi_pattern}
    patterns = [FilePattern(name, text, root) for name, text in texts.items() if text]
    images, labels, *rois = _group_files(paths, patterns, annotation_paths)
    cases = []
    for key in {**images, **labels}:
        case_images = images.get(key, [])
        first_path = (case_images or labels[key])[0]
        name = get_stem(first_path)
        if len(case_images) > 1:
            name = CHANNEL_SUFFIX_PATTERN.sub("", name)
        case = create_paired_case(name, case_images, labels.get(key, []), find_split(first_path, root))
        if rois and not case.problem:
            case = _add_roi(case, rois[0].get(key, []))
        cases.append(case)
    return cases


def _add_roi(case: Case, roi_paths: Sequence[Path]) -> Case:
    if len(roi_paths) == 1:
        return replace(case, roi=roi_paths[0])
    problem = f"{case.images[0]}: roi_pattern matches {len(roi_paths)} files for it. Provide one for each image."
    return replace(case, problem=problem, is_unpaired=not roi_paths)
