"""Runs a MONAI bundle that evseg did not train, with that bundle's own components."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping, Sequence
from copy import deepcopy
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from monai.transforms import Compose, EnsureChannelFirst, Invertd, LoadImaged, MapTransform, SaveImaged
from torch import Tensor

from evseg.io.geometry import to_canonical
from evseg.io.scan import Scan
from evseg.plan import PlanLike
from evseg.transforms.postprocessing import EvidentialActivationsd
from evseg.transforms.preprocessing import Preprocess
from evseg.utils.errors import UserError

EXTERNAL_DIRECTORY = Path("external")
"""Where a calibrated bundle keeps its copy of the external bundle."""

_REQUIRED_IDS = ("network_def", "preprocessing", "inferer")
_MIN_CORRELATION = 0.99
_MAX_COMPARED_PIXELS = 2**16
_UNCOVERED_LOG_ODDS = -30.0


def find_inference_config(directory: Path) -> Path | None:
    paths = [directory / "configs" / f"inference.{suffix}" for suffix in ConfigParser.suffixes]
    return next((path for path in paths if path.is_file()), None)


class ExternalBundle:
    """The components of a MONAI bundle's inference config, whose ``image`` is a path and whose ``pred`` is logits.

    Args:
        directory: the bundle's root.
    """

    def __init__(self, directory: Path | str) -> None:
        self.directory = Path(directory)
        self.config_path = find_inference_config(self.directory)
        if self.config_path is None:
            raise UserError(f"{self.directory}: is not a MONAI bundle: configs/inference.json is missing.")
        self._parser = ConfigParser()
        self._parser.read_config(self.config_path)
        self._parser["bundle_root"] = str(self.directory)
        if missing_ids := [config_id for config_id in _REQUIRED_IDS if config_id not in self._parser]:
            raise UserError(f"{self.config_path}: must define {' and '.join(missing_ids)}, as model zoo bundles do.")
        sys.path.insert(1, str(self.directory))  # for its scripts/, as monai.bundle.run does
        self.preprocessing = self._parse_transforms("preprocessing")
        loader_indices = [
            index for index, item in enumerate(self.preprocessing.transforms) if isinstance(item, LoadImaged)
        ]
        if not loader_indices:
            raise UserError(f"{self.config_path}: preprocessing must contain LoadImaged.")
        self._is_channel_first = self.preprocessing.transforms[loader_indices[0]]._loader.ensure_channel_first
        self._load_transform = Compose(self.preprocessing.transforms[: loader_indices[0] + 1])
        self._remaining_transforms = Compose(self.preprocessing.transforms[loader_indices[0] + 1 :])
        postprocessing = self._parse_transforms("postprocessing").transforms
        self.postprocessing = Compose([item for item in postprocessing if not isinstance(item, SaveImaged)])

    def get_component(self, config_id: str) -> Any:
        return self._parser.get_parsed_content(config_id)

    def preprocess_files(self, paths: Sequence[Path], scan: Scan) -> tuple[MetaTensor, tuple[int, ...]]:
        """Return the network's input, and the permutation from the external reader's axes to those of ``scan``."""
        is_dicom_series = len(paths) > len(scan.pixels)
        source = str(paths[0].parent) if is_dicom_series else [str(path) for path in paths]
        try:
            loaded = self._load_transform({"image": source})
            channels = loaded["image"] if self._is_channel_first else EnsureChannelFirst()(loaded["image"])
            axis_order = _find_axis_order(channels, scan, paths[0])
            return self._remaining_transforms(loaded)["image"], axis_order
        except RuntimeError as error:  # Compose wraps every error of a transform
            cause = " ".join(str(error.__cause__ or error).split())
            raise UserError(f"{paths[0]}: the preprocessing in {self.config_path} failed ({cause}).") from error

    def _parse_transforms(self, config_id: str) -> Compose:
        transforms = self.get_component(config_id) if config_id in self._parser else []
        return Compose(transforms if isinstance(transforms, Compose) else list(transforms)).flatten()


def load_external_bundle(bundle_root: Path | str) -> ExternalBundle:
    """Return the external bundle that a calibrated bundle wraps."""
    return ExternalBundle(Path(bundle_root) / EXTERNAL_DIRECTORY)


def get_external_component(bundle: ExternalBundle, config_id: str) -> Any:
    return bundle.get_component(config_id)


def _find_axis_order(loaded: Tensor, scan: Scan, source: object) -> tuple[int, ...]:
    """Return the permutation from the external reader's axes to the file's. MONAI's readers transpose 2D images."""
    actual = loaded.as_subclass(Tensor).float().numpy()[: len(scan.pixels)]
    orders = list(permutations(range(len(scan.shape))))
    for order in orders[::-1] if len(scan.shape) == 2 else orders:
        if actual.ndim == scan.pixels.ndim and tuple(actual.shape[1 + axis] for axis in order) == scan.shape:
            step = (scan.pixels[0].size // _MAX_COMPARED_PIXELS) | 1
            pair = np.stack([actual[0].transpose(order).flat[::step], scan.pixels[0].flat[::step]])
            if not pair.std(1).any() or np.corrcoef(pair)[0, 1] > _MIN_CORRELATION:
                return order
    raise UserError(
        f"{source}: the bundle's LoadImaged reads other pixels (shape {actual.shape}) than evseg does "
        f"(shape {scan.pixels.shape}). Convert the file to NIfTI or PNG."
    )


class InverseGeometry:
    """Maps the network's outputs back to one file's grid, by inverting the external preprocessing."""

    def __init__(
        self, bundle: ExternalBundle, image: MetaTensor, scan: Scan, axis_order: tuple[int, ...], class_count: int
    ) -> None:
        self.bundle = bundle
        self.reference = MetaTensor(torch.empty(0)).copy_meta_from(image)
        self.geometry = Scan(np.empty(0), scan.affine)
        self.axis_order = axis_order
        self.class_count = class_count

    def create_data(self, prediction: Tensor) -> dict[Hashable, Any]:
        """Return the dictionary that the external evaluator would pass to its postprocessing."""
        reference = MetaTensor(torch.empty(0)).copy_meta_from(self.reference)
        reference.applied_operations = deepcopy(self.reference.applied_operations)
        return {"image": reference, "pred": MetaTensor(prediction).copy_meta_from(reference)}

    def to_file_axes(self, maps: Tensor) -> Tensor:
        return maps.as_subclass(Tensor).permute(0, *(1 + axis for axis in self.axis_order))

    def __call__(self, logits: Tensor) -> Tensor:
        """Return ``(1, channel, *spatial)`` logits in the file's canonical axes.

        A pixel that the preprocessing cropped has zero logits, so it is uncertain, and it is not novel.
        """
        offsets = torch.zeros(logits.shape[1], *[1] * (logits.ndim - 2))
        offsets[self.class_count :] = _UNCOVERED_LOG_ODDS
        invert = Invertd("pred", self.bundle.preprocessing, "image", nearest_interp=False)
        inverted = self.to_file_axes(invert(self.create_data(logits[0].cpu() - offsets))["pred"]) + offsets
        return torch.from_numpy(to_canonical(inverted.numpy(), self.geometry).copy())[None].to(logits.device)


class ExternalPreprocessd(MapTransform):
    """Applies the external preprocessing to the files of a case that :class:`LoadScand` has read.

    It adds what :class:`Preprocessd` adds, and the :class:`InverseGeometry` under ``<key>_inverse``.

    Args:
        keys: keys of the scans.
        bundle: the external bundle.
        plan: provides the classes.
        pixel_size: pixel size of 2D images in micrometres, for the areas in the worklist.
    """

    def __init__(self, keys: str, bundle: ExternalBundle, plan: PlanLike, pixel_size: float | None = None) -> None:
        super().__init__(keys)
        self.bundle = bundle
        self.preprocess = Preprocess(plan=plan, pixel_size=pixel_size)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(result):
            scan = result[key]
            if f"{key}_paths" not in result:
                raise UserError("An external bundle reads its own input files. Pass a path instead of an array.")
            image, axis_order = self.bundle.preprocess_files(result[f"{key}_paths"], scan)
            plan = self.preprocess.plan
            if (len(image), image.ndim - 1) != (plan.channels, len(plan.patch)):
                raise UserError(
                    f"{result[f'{key}_source']}: has shape {tuple(image.shape)} after preprocessing, but the model "
                    f"requires {plan.channels} channels and {len(plan.patch)} spatial axes."
                )
            result[key] = image.as_tensor().float().cpu()
            result[f"{key}_scan"] = scan
            result[f"{key}_spacing"] = self.preprocess.get_spacing(scan)
            result[f"{key}_inverse"] = InverseGeometry(self.bundle, image, scan, axis_order, len(plan.class_names))
        return result


class ExternalPostprocessd(MapTransform):
    """Applies ``activations``, and then replaces its mask with that of the external postprocessing.

    The mask is not replaced if that postprocessing does not produce discrete labels on the file's grid.

    Args:
        keys: the key of the logits.
        activations: computes the maps.
    """

    def __init__(self, keys: str, activations: EvidentialActivationsd) -> None:
        super().__init__(keys)
        self.activations = activations

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        key = self.keys[0]
        inverse: InverseGeometry = data["image_inverse"]
        result = self.activations(data)
        external_data = inverse.bundle.postprocessing(inverse.create_data(data[key][: inverse.class_count].clone()))
        mask = inverse.to_file_axes(external_data["pred"]).cpu()
        if mask.shape[1:] == result[key].shape[1:] and torch.equal(mask, mask.round()):
            result[key] = (mask if len(mask) == 1 else mask.argmax(0, keepdim=True)).to(result[key].dtype)
        return result
