"""The case record, and functions that list, name and read a case's files."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from evseg.data.case_source import CaseSource
from evseg.data.decode_cache import decode_cache
from evseg.data.dicom_cases import select_dicom_images
from evseg.io.annotations import name_mask_values
from evseg.io.dicom import is_dicom
from evseg.io.dicom_labels import is_dicom_label, read_dicom_mask
from evseg.io.dicom_scan import DicomSource, align_mask_to_frames
from evseg.io.geojson import PixelBox, read_geojson_mask
from evseg.io.geometry import check_aligned
from evseg.io.masks import read_mask
from evseg.io.paths import (
    GEOJSON_SUFFIXES,
    JPEG_SUFFIXES,
    NRRD_SUFFIXES,
    SCAN_SUFFIXES,
    SLIDE_SUFFIXES,
    TIFF_SUFFIXES,
    get_stem,
    get_suffix,
    list_data_files,
)
from evseg.io.reader import read_file, read_scan
from evseg.io.scan import Scan, resolve_undeclared_axis
from evseg.io.segments import restore_extent
from evseg.io.slides import Slide
from evseg.io.tables import TABLE_SUFFIXES
from evseg.io.tiff import list_unread_scenes
from evseg.transforms.instances import get_instance_classes
from evseg.utils.errors import MAX_LINES_PER_KIND, UserError
from evseg.utils.logging import logger
from evseg.utils.output_record import RECORD_NAME, list_recorded_files

WORKLIST_FILE_NAMES = ("cases.csv", "report.html")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "tr"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "ts"), "test"),
}
"""The canonical name of each accepted spelling of a split."""

_OUTPUT_MARKER_FILES = (
    WORKLIST_FILE_NAMES,
    ("cases.csv", "metrics.json"),
    ("history.csv", "split.json"),
)
"""A directory that contains all files of one entry, without a record of them, is an output directory of evseg."""
_TRACKING_DIRECTORIES = ("tensorboard", "mlruns")


@dataclass(frozen=True)
class Case:
    """One image and its metadata.

    Attributes:
        name: unique within a dataset.
        images: one file, one file per channel, or the files or the directory of a DICOM series.
        label: the mask file.
        patient: the patient id, by which a split can group cases.
        patient_alias: an id that does not group this dataset, but under which a bundle may know the patient.
        split: ``train``, ``validation`` or ``test``, if the layout specifies it.
        subsets: the names of the groups for which metrics are also reported separately.
        problem: an error message if the layout is invalid for this case. It is raised when the case is read.
        fingerprint: the hash of the pixels, if it is precomputed.
        normalized_fingerprint: the hash of the pixels in their normal form, if that differs; see ``fingerprints.py``.
        rgb_fingerprint: of a grey image, the ``fingerprint`` that it would have as RGB.
        class_index: the label, in classification.
        class_names: the classes that the label contains, if they are known. Each is kept in the training split.
        is_slide: whether the image is a whole-slide image, which is read in tiles.
        roi: a mask file of the region of interest. Pixels outside it count in no loss and no metric.
        is_unpaired: whether ``problem`` is a missing file, so that ``skip_unpaired`` omits the case.
        is_skipped: whether this is an input that is only listed in the worklist, with ``problem`` as the reason.
        volume_index: the echo or time point to read, if the DICOM files contain several.
        segments: the names to read from a label that names its classes; empty for all.
        box: the region to read, if the image is a slide.
        source: the exported result that the label corrects or accepts.
        is_model_labeled: whether the label is a model's own mask. Such a case is only trained on.
    """

    name: str
    images: tuple[Path, ...]
    label: Path | None = None
    patient: str | None = None
    split: str | None = None
    subsets: tuple[str, ...] = ()
    problem: str | None = None
    fingerprint: str | None = None
    class_index: int | None = None
    is_slide: bool = False
    roi: Path | None = None
    is_unpaired: bool = False
    is_skipped: bool = False
    volume_index: int | None = None
    normalized_fingerprint: str | None = None
    rgb_fingerprint: str | None = None
    class_names: tuple[str, ...] = ()
    patient_alias: str | None = None
    segments: tuple[str, ...] = ()
    box: PixelBox | None = None
    source: CaseSource | None = None
    is_model_labeled: bool = False

    def get_fingerprints(self) -> list[str]:
        return list(filter(None, (self.fingerprint, self.normalized_fingerprint, self.rgb_fingerprint)))


def create_paired_case(name: str, images: Sequence[Path], labels: Sequence[Path], split: str | None) -> Case:
    """Create a case from the files with one name. ``Case.problem`` is set unless they are one image and one mask.

    Several files are one image if their stems differ only in nnU-Net's four-digit channel number.
    """
    stems = {get_stem(path) for path in images}
    is_one_image = len(images) == 1 or (
        len(stems) == len(images) and all(re.fullmatch(re.escape(name) + r"(_\d{4})?", stem) for stem in stems)
    )
    problem = None
    if not images:
        problem = f"{labels[0]}: has no image. Add one with the same name, or use --skip_unpaired true."
    elif not labels:
        problem = f"{images[0]}: has no mask. Add one with the same name, or use --skip_unpaired true."
    elif len(labels) > 1:
        problem = f"{images[0]}: matches two masks, {labels[0]} and {labels[1]}. Remove one."
    elif not is_one_image:
        problem = f"{labels[0]}: matches two images, {images[0]} and {images[1]}. Rename one image and its mask."
    label = labels[0] if labels else None
    return Case(name, tuple(images or labels), label, split=split, problem=problem, is_unpaired=not (images and labels))


def read_case_scan(case: Case) -> Scan:
    if case.box is None:
        decode = partial(read_scan, case.images, case.volume_index)
        return decode() if case.label is None else decode_cache.read_scan(case.images, case.volume_index, decode)
    left, top, right, bottom = case.box
    slide = Slide(case.images[0])
    return replace(slide.read_scan(case.box, (right - left, bottom - top)), spacing=slide.spacing)


def _read_raster_mask(path: Path, segments: tuple[str, ...] = ()) -> Scan:
    return decode_cache.read_scan([path], segments, partial(read_mask, path, segments))


def _is_raster_label(path: Path) -> bool:
    return get_suffix(path) not in GEOJSON_SUFFIXES and not is_dicom_label(path)


def _read_vector_label(case: Case, path: Path, scan: Scan) -> tuple[Scan, Scan]:
    """Return the image, and the GeoJSON, SEG or RTSTRUCT file on its grid."""
    if get_suffix(path) not in GEOJSON_SUFFIXES:
        return scan, read_dicom_mask(path, scan, case.segments)
    scan = resolve_undeclared_axis(scan, 2)
    if len(scan.shape) != 2:
        raise UserError(f"{path}: labels a 2D image, but {case.images[0]} is a volume. Use .seg.nrrd or NIfTI.")
    return scan, read_geojson_mask(path, scan.shape, case.segments, case.box)


def _align_raster_label(mask: Scan, path: Path, scan: Scan, image_path: Path) -> tuple[Scan, Scan]:
    if mask.segment_names is None:
        scan = resolve_undeclared_axis(scan, len(mask.shape))
    else:  # 3D Slicer stores a 2D segmentation as one slice
        scan = resolve_undeclared_axis(scan, 3) if mask.shape[2] > 1 else scan
        mask = restore_extent(mask, path, scan, image_path)
    return scan, _align_mask(mask, path, scan, image_path)


def _add_predicted_instances(mask: Scan, path: Path, source: CaseSource) -> Scan:
    """Give a model's unmodified ``_seg`` map its instances, and fill the holes that they fill, as the report shows."""
    instances_path = source.find_layer(path.parent, "instances")
    if instances_path is None or path != source.find_layer(path.parent, "seg"):
        return mask
    instances = read_mask(instances_path).pixels.reshape(mask.shape)
    instance_classes = np.append(0, get_instance_classes(instances, mask.pixels[0])).astype(np.int32)
    return replace(mask, pixels=np.where(instances > 0, instance_classes[instances], mask.pixels), instances=instances)


def read_case_mask(case: Case) -> Scan:
    """Return the mask of :func:`read_labeled_case`, perhaps in other axes. The image is read only if it is needed."""
    assert case.label is not None
    if case.source or get_suffix(case.label) in NRRD_SUFFIXES or not _is_raster_label(case.label):
        return read_labeled_case(case)[1]
    return _read_raster_mask(case.label)


def read_labeled_case(case: Case) -> tuple[Scan, Scan]:
    """Read a case's image and mask, and check that they are aligned. Errors in both files are raised together."""
    if case.problem:
        raise UserError(case.problem)
    if case.label is None:
        raise ValueError(f"case {case.name!r} has label=None.")
    problems: list[str] = []
    try:
        scan = read_case_scan(case)
    except UserError as error:
        problems += error.problems
    try:
        mask = _read_raster_mask(case.label, case.segments) if _is_raster_label(case.label) else None
    except UserError as error:
        problems += error.problems
    if problems:
        raise UserError(*problems)
    if mask is None:
        scan, mask = _read_vector_label(case, case.label, scan)
    else:
        scan, mask = _align_raster_label(mask, case.label, scan, case.images[0])
    if scan.is_single_slice and mask.segment_names is not None:
        scan, mask = resolve_undeclared_axis(scan, 2), replace(mask, pixels=mask.pixels[:, 0], affine=None)
    if case.source is not None:
        mask = name_mask_values(mask, case.source.class_names, case.source.class_values, case.label)
        mask = _add_predicted_instances(mask, case.label, case.source)
        if scan.affine is None and case.source.spacing:  # predict may have had --pixel_size
            scan = replace(scan, spacing=case.source.spacing)
    return scan, mask


def read_roi(path: Path, scan: Scan, image_path: Path) -> NDArray[np.bool_]:
    """Return a ``(1, *spatial)`` region of interest: the pixels that are not black, or the bright ones of a JPEG."""
    roi = _align_mask(read_file(path, is_mask=True), path, scan, image_path)
    values = roi.pixels.max(0, keepdims=True) if roi.palette is None else roi.palette.max(1)[roi.pixels]
    is_inside = values > (values.max() / 2 if get_suffix(path) in JPEG_SUFFIXES else 0)
    if not is_inside.any():
        raise UserError(f"{path}: the region of interest is empty. Mark the pixels to analyse with a value above 0.")
    return is_inside


def _align_mask(mask: Scan, mask_path: Path, scan: Scan, image_path: Path) -> Scan:
    """Check that a mask is on its image's grid. A TIFF stack has no position, so only its shape is compared."""
    if len(mask.shape) != len(scan.shape):
        raise UserError(
            f"{mask_path}: is {len(mask.shape)}D with size {mask.shape}, but {image_path} is {len(scan.shape)}D with "
            f"size {scan.shape} and {len(scan.pixels)} channels. Save both with the same axes."
        )
    if isinstance(scan.header, DicomSource):
        mask = align_mask_to_frames(mask, scan)
    elif get_suffix(mask_path) in TIFF_SUFFIXES or get_suffix(image_path) in TIFF_SUFFIXES:
        mask = replace(mask, affine=scan.affine)
    check_aligned(mask, mask_path, scan, image_path)
    return mask


def _get_natural_sort_key(path: Path) -> list[tuple[str, int]]:
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", path.as_posix())]


def is_exported_case_directory(directory: Path) -> bool:
    """Return whether ``directory`` has a case's overlay and report layers."""
    return (directory / "layers").is_dir() and (directory / f"{directory.name}_overlay.png").is_file()


def _is_unrecorded_output_directory(directory: Path, file_names: Collection[str]) -> bool:
    """``file_names`` are the directory's unrecorded files."""
    if f"{directory.name}_overlay.png" in file_names and is_exported_case_directory(directory):
        return True
    if (directory / "resume/run.json").is_file() and RECORD_NAME not in file_names:
        return True
    return any(all(name in file_names for name in names) for names in _OUTPUT_MARKER_FILES)


def list_files(directory: Path, exclude_directory: Callable[[Path], bool] = lambda _: False) -> list[Path]:
    """List the files under ``directory`` recursively, in natural sort order.

    Hidden entries, evseg's outputs and subdirectories for which ``exclude_directory`` is true are skipped.
    """
    if not directory.is_dir():
        raise UserError(f"dataset_dir: {directory} is not a directory. Specify the directory that contains the images.")
    paths: list[Path] = []
    visited = set()
    output_directories = []
    recorded_paths = list_recorded_files(directory.resolve().parents)
    for parent, directory_names, file_names in os.walk(directory, followlinks=True):
        real_parent = os.path.realpath(parent)
        visited.add(real_parent)
        if RECORD_NAME in file_names:
            recorded_paths |= list_recorded_files([Path(parent)])
            directory_names[:] = [name for name in directory_names if name not in _TRACKING_DIRECTORIES]
        names = [name for name in file_names if os.path.join(real_parent, name) not in recorded_paths]
        if Path(parent) != directory and _is_unrecorded_output_directory(Path(parent), names):
            output_directories.append(parent)
            directory_names.clear()
            continue
        directory_names[:] = [
            name
            for name in directory_names
            if not name.startswith((".", "__MACOSX"))
            and not exclude_directory(Path(parent, name))
            and os.path.realpath(os.path.join(real_parent, name)) not in visited
        ]
        paths += [Path(parent, name) for name in names if not name.startswith(".")]
    log_skipped_files("output directories of evseg", sorted(output_directories))
    return sorted(paths, key=_get_natural_sort_key)


def exclude_data_files(paths: Sequence[Path]) -> list[Path]:
    """Omit the files that belong to a header among ``paths``, such as the ``.raw`` file of a ``.mhd`` file."""
    data_paths = {data_path for path in paths for data_path in list_data_files(path)}
    return [path for path in paths if path not in data_paths]


def log_skipped_files(reason: str, names: Sequence[object]) -> None:
    """Log the number of ``names`` and the first few, on one line."""
    if names:
        omitted_count = len(names) - MAX_LINES_PER_KIND
        listed = ", ".join(map(str, names[:MAX_LINES_PER_KIND]))
        logger.warning(
            "Skipped %s (%d): %s%s", reason, len(names), listed, f" and {omitted_count} more" * (omitted_count > 0)
        )


def select_scan_files(paths: Sequence[Path], annotation_paths: Sequence[Path] = ()) -> list[Path]:
    """Return the 2D images, volumes and DICOM images among ``paths``, and log the unread files and scenes.

    ``annotation_paths`` are among ``paths``. A slide is returned if one of them has its stem.
    """
    annotation_stems = {get_stem(path) for path in annotation_paths}
    excluded_paths = set(annotation_paths)
    paths = [path for path in exclude_data_files(paths) if path not in excluded_paths]
    slide_paths = {path for path in paths if get_suffix(path) in SLIDE_SUFFIXES and get_stem(path) in annotation_stems}
    unread_paths = [
        path for path in paths if get_suffix(path) not in SCAN_SUFFIXES + TABLE_SUFFIXES and path.name != "dataset.json"
    ]
    dicom_paths = [path for path in unread_paths if is_dicom(path)]
    log_skipped_files("files of another type", sorted({*unread_paths} - {*dicom_paths} - slide_paths))
    scan_paths = [path for path in paths if get_suffix(path) in SCAN_SUFFIXES]
    scenes = [f"{path} {scene}" for path in scan_paths for scene in list_unread_scenes(path)]
    log_skipped_files("scenes after a file's first", scenes)
    return [*scan_paths, *sorted(slide_paths), *select_dicom_images(dicom_paths, scan_paths, annotation_paths)]


def list_image_files(directory: Path) -> list[Path]:
    """List the 2D images and volumes among the files of :func:`list_files`."""
    return select_scan_files(list_files(directory))


def make_unique_names(paths: Sequence[Path], root: Path) -> list[str]:
    """Return each file's stem. Colliding names get their directories under ``root``, their suffix, then a number."""
    names = [get_stem(path) for path in paths]
    for include_suffix, include_number in ((False, False), (True, False), (True, True)):
        # Names are case-folded because the file systems of macOS and Windows are case-insensitive.
        name_counts = Counter([*WORKLIST_FILE_NAMES, *(name.casefold() for name in names)])
        for index, path in enumerate(paths):
            if name_counts[names[index].casefold()] <= 1:
                continue
            directories = path.relative_to(root).parts[:-1] if path.is_relative_to(root) else ()
            components = [*directories, get_stem(path)]
            if include_suffix:
                components.append(get_suffix(path)[1:].replace(".", "_"))
            if include_number:
                components.append(str(index + 1))
            names[index] = "_".join(components)
    return names
