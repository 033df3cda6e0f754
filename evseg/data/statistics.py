"""The properties of each case from which a plan is derived."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evseg.data.cases import Case, read_labeled_case
from evseg.data.description import read_dataset_description
from evseg.data.field_of_view import has_field_stop
from evseg.data.fingerprints import compute_fingerprints
from evseg.data.split import check_case_count
from evseg.io.dicom_scan import DicomSource
from evseg.io.geometry import get_canonical_order, get_canonical_shape
from evseg.io.mask_encoding import infer_mask_classes
from evseg.io.mask_kinds import MaskStatistics
from evseg.io.mask_values import compute_brightness
from evseg.transforms.channels import PixelRange, compute_color_fraction
from evseg.utils.errors import UserError
from evseg.utils.parallel import map_or_raise

_INTENSITY_SAMPLE_SIZE = 1000


def _subsample_pixels(indices: NDArray[Any] | range) -> NDArray[Any]:
    """An odd step avoids sampling the same columns in every row."""
    return np.asarray(indices[:: (len(indices) // _INTENSITY_SAMPLE_SIZE) | 1], int)


@dataclass(frozen=True)
class CaseStatistics:
    """Sizes are in canonical axis order.

    Attributes:
        color_fraction: from :func:`compute_color_fraction`; 0 unless the image is 2D with 3 channels.
        is_camera_image: whether the file is a 2D image outside DICOM.
        has_field_stop: whether it is a 2D image with dark corners around a lit view.
        is_dicom_ct: whether the file declares the modality CT.
        intensities: ``(channel, count)``, a sample of all pixels.
        foreground_intensities: ``(channel, count)``, a sample of the pixels that are not background.
        foreground_values: the mask value of each of those pixels.
    """

    case: Case
    shape: NDArray[Any]
    spacing: NDArray[Any] | None
    color_fraction: float
    is_camera_image: bool
    has_field_stop: bool
    is_dicom_ct: bool
    pixel_range: PixelRange
    intensities: NDArray[Any]
    foreground_intensities: NDArray[Any]
    foreground_values: NDArray[Any]
    foreground_fraction: float
    mask: MaskStatistics

    @classmethod
    def from_case(cls, case: Case) -> CaseStatistics:
        scan, mask = read_labeled_case(case)
        compute_fingerprints(case, scan)  # cached, so that the split does not decode the image again
        assert case.label is not None
        mask_statistics = MaskStatistics.from_mask(case.label, mask)
        values = mask.pixels[0]
        if mask_statistics.is_blended:
            foreground = compute_brightness(values) > mask_statistics.max_brightness / 2
        else:
            foreground = values > 0 if mask.is_annotation else values != min(mask_statistics.counts, key=abs)
        foreground_sample = np.unravel_index(_subsample_pixels(np.flatnonzero(foreground)), values.shape)
        sample = np.unravel_index(_subsample_pixels(range(values.size)), values.shape)
        is_2d = len(scan.shape) == 2
        return cls(
            case=case,
            shape=np.array(get_canonical_shape(scan)),
            spacing=None if scan.spacing is None else np.array(scan.spacing)[get_canonical_order(scan)],
            color_fraction=compute_color_fraction(scan.pixels) if is_2d and len(scan.pixels) == 3 else 0.0,
            is_camera_image=is_2d and scan.header is None,
            has_field_stop=is_2d and has_field_stop(scan.pixels),
            is_dicom_ct=isinstance(scan.header, DicomSource) and scan.header.frames[0].modality == "CT",
            pixel_range=PixelRange.from_pixels(scan.pixels),
            intensities=np.array([channel[sample] for channel in scan.pixels]),
            foreground_intensities=np.array([channel[foreground_sample] for channel in scan.pixels]),
            foreground_values=values[foreground_sample],
            foreground_fraction=float(foreground.mean()),
            mask=mask_statistics,
        )

    @property
    def channels(self) -> int:
        return len(self.intensities)

    def format_layout(self) -> str:
        is_plain_image = len(self.shape) == 2 and self.channels in (1, 3)
        return f"{len(self.shape)}D with {'1 or 3' if is_plain_image else self.channels} channels"


def compute_case_statistics(cases: Sequence[Case]) -> list[CaseStatistics]:
    """Read every case once, and raise the problems of all cases together."""
    statistics: list[CaseStatistics] = []
    problems = check_case_count(cases)
    try:
        statistics.extend(map_or_raise(CaseStatistics.from_case, cases))
    except UserError as error:
        problems += error.problems
    for common_layout, _ in Counter(item.format_layout() for item in statistics).most_common(1):
        problems += [
            f"{item.case.images[0]}: is {item.format_layout()}, but most cases are {common_layout}. "
            "Convert or remove it."
            for item in statistics
            if item.format_layout() != common_layout
        ]
    if problems:
        raise UserError(*problems)
    return statistics


def add_class_names(
    statistics: Sequence[CaseStatistics],
    *,
    dataset_dir: Path | str,
    mask_kind: str | None = None,
    ignore_value: int | None = None,
    instances: bool = False,
) -> list[Case]:
    """Return the cases with ``class_names`` set to the foreground classes of each mask. See :func:`create_plan`."""
    declared = read_dataset_description(dataset_dir).class_names
    classes = infer_mask_classes([item.mask for item in statistics], mask_kind, ignore_value, declared, instances)
    encoding = classes.encoding
    names_by_value = dict(zip(encoding.values[1:], classes.names[1:], strict=True))
    names_by_segment = {name.casefold(): name for name in classes.names[1:]}
    cases = []
    for item in statistics:
        values = item.mask.counts.keys() - {encoding.values[0], encoding.ignore}
        if item.mask.is_annotation and len(classes.names) == 2:
            names: list[str | None] = [classes.names[1] for _ in item.mask.segment_names]
        elif item.mask.is_annotation or (encoding.segments and item.mask.segment_names):
            names = [names_by_segment.get(name.casefold()) for name in item.mask.segment_names.values()]
        else:
            names = [names_by_value.get(value) if encoding.kind == "classes" else classes.names[1] for value in values]
        cases.append(replace(item.case, class_names=tuple(sorted(set(filter(None, names))))))
    return cases
