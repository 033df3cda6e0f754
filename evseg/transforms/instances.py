"""Instance segmentation through object cores: the training target, and watershed postprocessing."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from monai.config import KeysCollection
from monai.transforms import MapTransform
from monai.utils import ensure_tuple
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage
from skimage import measure
from skimage.segmentation import watershed

from evseg.transforms.arrays import convert_like, describe_entry, get_channel_first_array
from evseg.utils.errors import UserError

CORE_LABEL = 1
BOUNDARY_LABEL = 2


def label_components(classes: NDArray[Any]) -> NDArray[np.int32]:
    """Return consecutive ids of the face-connected components of each class index above 0."""
    return measure.label(classes.clip(0), connectivity=1).astype(np.int32, copy=False)


def get_instance_classes(instances: NDArray[np.integer], classes: NDArray[Any]) -> NDArray[np.intp]:
    """Return the class index of each id from 1. An instance has one class, apart from the background in its holes."""
    is_labeled = (instances > 0) & (classes > 0)
    instance_classes = np.ones(instances.max(initial=0) + 1, np.intp)
    instance_classes[instances[is_labeled]] = classes[is_labeled]
    return instance_classes[1:]


def find_holes(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the pixels that ``mask`` encloses. One labelling is faster than ``ndimage.binary_fill_holes``."""
    components, _ = ndimage.label(np.pad(~mask, 1, constant_values=True))
    return components[(slice(1, -1),) * mask.ndim] > 1  # the padding is component 1


def compute_core_target(instances: NDArray[np.integer], margin: ArrayLike) -> NDArray[np.uint8]:
    """Convert ``(*spatial)`` instance ids, with 0 as the background, to the target of ``CoreLoss``.

    Args:
        instances: the ids.
        margin: an integer, or one for each axis. Along an axis with margin 0, only the pixels that touch another
            instance are removed from a core.

    Returns:
        1 at pixels more than ``margin`` pixels inside an instance, 2 between the cores of adjacent instances, else 0.
    """
    window_size = 2 * np.broadcast_to(margin, instances.ndim) + 1
    ids = instances.astype(np.int32)
    is_foreground = ids > 0
    foreground_ids = np.where(is_foreground, ids, np.iinfo(np.int32).max)

    def has_several_instances(size: NDArray[Any]) -> NDArray[np.bool_]:
        return ndimage.minimum_filter(foreground_ids, size) < ndimage.maximum_filter(ids, size)

    is_core = is_foreground & (ndimage.minimum_filter(ids, window_size) == ndimage.maximum_filter(ids, window_size))
    if window_size.min() == 1:
        is_core &= ~has_several_instances(window_size.clip(3))
    is_boundary = has_several_instances((2 * window_size).clip(3))
    return np.where(is_core, np.uint8(CORE_LABEL), np.uint8(BOUNDARY_LABEL) * is_boundary)


class InstanceCoreTargetd(MapTransform):
    """Dictionary version of :func:`compute_core_target`: adds the ``(1, *spatial)`` float32 target of ``CoreLoss``.

    The input is not modified, and the target has its type and metadata. ``DecodeMaskd`` merges touching instances,
    so apply this transform before it, or to its ``instances_key``.

    Args:
        keys: the keys of ``(1, *spatial)`` instance ids; values below 1 are background. If a mask has only one
            foreground value, its connected components are the instances.
        margin: the distance in pixels by which each instance is eroded to its core.
        output_keys: the key of the target, for each of ``keys``.
        allow_missing_keys: whether to skip keys that are not in the data.
    """

    def __init__(
        self,
        keys: KeysCollection,
        margin: int = 5,
        *,
        output_keys: KeysCollection = "cores",
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        if not isinstance(margin, int) or margin < 1:
            raise UserError(f"margin must be a positive integer; got {margin!r}.")
        self.margin = margin
        self.output_keys = ensure_tuple(output_keys)
        if not len(self.keys) == len(self.output_keys) == len(set(self.output_keys)):
            raise UserError(f"output_keys must have one distinct key for each of keys={keys!r}; got {output_keys!r}.")

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        output = dict(data)
        for key, output_key in self.key_iterator(data, self.output_keys):
            instances = _to_instance_ids(get_channel_first_array(data, key), describe_entry(data, key))
            target = compute_core_target(instances, self.margin)
            output[output_key] = convert_like(target[None].astype(np.float32), data[key])
        return output


def _to_instance_ids(mask: NDArray[Any], source: str) -> NDArray[np.int32]:
    if len(mask) != 1:
        raise UserError(
            f"{source}: has shape {mask.shape}; expected one channel of instance ids. "
            "DecodeMaskd(instances_key=...) converts an RGB mask."
        )
    if mask.dtype.kind == "f" and (mask != mask.round()).any():
        raise UserError(f"{source}: contains non-integer values. Resample masks with nearest-neighbor interpolation.")
    ids = mask[0].astype(np.int32).clip(0)
    has_multiple_ids = len(np.unique(ids[ids > 0])) > 1
    return ids if has_multiple_ids else label_components(ids)


def _label_large_components(classes: NDArray[Any], min_area: int, pixel_area: float) -> NDArray[np.int32]:
    components = label_components(classes)
    is_retained = np.bincount(components.ravel()) * pixel_area >= min_area
    is_retained[0] = False
    consecutive_ids = (np.cumsum(is_retained) * is_retained).astype(np.int32)
    return consecutive_ids[components]


@dataclass(frozen=True, kw_only=True)
class SeparateInstances:
    """Splits each foreground class into instances with a watershed whose markers are the predicted cores.

    Args:
        threshold: the probability above which a pixel belongs to a core.
        min_core_area: smaller cores, measured in pixels at the network's resolution, are discarded.
        min_object_area: a foreground component without a core is an instance if it has this many such pixels.
            With None, it never is.
        fill_holes: whether background enclosed by an instance is assigned to it.
    """

    threshold: float = 0.5
    min_core_area: int = 32
    fill_holes: bool = True
    min_object_area: int | None = None

    def __call__(
        self, foreground: NDArray[Any], core_probability: NDArray[np.floating], pixel_area: float = 1.0
    ) -> NDArray[np.int32]:
        """Return consecutive instance ids from 1.

        Args:
            foreground: a boolean mask, or class indices. An instance never contains two foreground classes.
            core_probability: of the same shape.
            pixel_area: an input pixel's area or volume, in network pixels.
        """
        classes = foreground.view(np.uint8) if foreground.dtype == bool else foreground
        instances = _label_large_components(
            classes * (core_probability > self.threshold), self.min_core_area, pixel_area
        )
        for class_index, box in enumerate(ndimage.find_objects(classes), 1):
            if box is None:
                continue
            is_class = classes[box] == class_index
            markers = instances[box] * is_class
            # The core interiors are most of the pixels and already have their ids, so the watershed skips them.
            mask = is_class & ~ndimage.binary_erosion(markers > 0)
            instances[box] = np.maximum(instances[box], watershed(-core_probability[box], markers * mask, mask=mask))
        if self.min_object_area is not None:
            coreless = _label_large_components(classes * (instances == 0), self.min_object_area, pixel_area)
            instances = np.where(coreless > 0, coreless + instances.max(), instances)
        if self.fill_holes:
            boxes = zip(ndimage.find_objects(instances), get_instance_classes(instances, classes), strict=True)
            for instance_id, (box, class_index) in enumerate(boxes, 1):
                region = instances[box]
                is_unassigned = (region == 0) & ((classes[box] == 0) | (classes[box] == class_index))
                region[find_holes(region == instance_id) & is_unassigned] = instance_id
        return instances
