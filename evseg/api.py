"""The Python API for inference with a trained segmentation bundle."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import voxel_sizes
from numpy.typing import ArrayLike

from evseg.bundle.load import add_novelty_output, create_inference_parser, load_single_pass_calibration
from evseg.data.loaders import collate_inputs
from evseg.engines import Evaluator
from evseg.export.onnx import write_onnx
from evseg.io.scan import Scan, composite_on_white, validate_scan
from evseg.plan import Plan, parse_plan
from evseg.transforms.postprocessing import Maps
from evseg.utils.errors import UserError, raise_user_errors
from evseg.utils.resources import SHIPPED_MODEL


def _create_scan(image: ArrayLike, affine: ArrayLike | None, plan: Plan) -> Scan:
    """Convert an array with optional trailing channels to a scan."""
    array = np.asarray(image)
    spatial_dims = len(plan.patch)
    if array.ndim not in (spatial_dims, spatial_dims + 1) or array.size == 0:
        raise UserError(
            f"image has shape {array.shape}, but the model requires {spatial_dims} non-empty spatial axes, "
            "optionally followed by a channel axis."
        )
    pixels = array[None] if array.ndim == spatial_dims else np.moveaxis(array, -1, 0)
    if spatial_dims == 2:
        has_alpha = len(pixels) == 4 and plan.channels == 3
        return validate_scan(Scan(composite_on_white(pixels) if has_alpha else pixels), "image")
    if affine is None:
        raise UserError(
            "affine is required for a volume. Call model(array, affine), with the 4 x 4 matrix from voxel indices to "
            "RAS millimetres."
        )
    matrix = np.asarray(affine, float)
    if matrix.shape != (4, 4):
        raise UserError(f"affine must have shape (4, 4); got {matrix.shape}.")
    return validate_scan(Scan(pixels, matrix, tuple(voxel_sizes(matrix))), "image")


class Model:
    """Runs the components of a bundle's ``inference.json`` without writing files. See :func:`evseg.load`.

    Attributes:
        network: in evaluation mode, on ``device``.
        inferer: applies the network, with the configured test-time augmentation.
        head: converts logits to an opinion.
        calibration: for the configured inferer settings.
        plan: the model's plan.
        preprocessing: the dictionary transform from ``{"image": path}`` to the network's input.
        device: where the network runs.
    """

    def __init__(self, bundle: Path | str | None = None, **options: Any) -> None:
        self.bundle_root = Path(bundle or SHIPPED_MODEL)
        with raise_user_errors():
            parser = create_inference_parser(self.bundle_root, options)
            self.device = parser.get_parsed_content("device")
            self.network = parser.get_parsed_content("network")
            novelty_network = parser.get_parsed_content("novelty_network")
            self.inferer = parser.get_parsed_content("inferer")
            self.head = parser.get_parsed_content("head")
            self.calibration = parser.get_parsed_content("calibration")
            self.plan = parse_plan(parser.get_parsed_content("plan"))
            self.preprocessing = parser.get_parsed_content("preprocessing")
            postprocessing = parser.get_parsed_content("postprocessing")
        self._evaluator = Evaluator(
            device=self.device,
            val_data_loader=[],
            network=novelty_network,
            inferer=self.inferer,
            postprocessing=postprocessing,
        )
        # The evaluator stores the current batch in its state, so concurrent calls would exchange their results.
        self._evaluator_lock = threading.Lock()

    def __call__(self, image: ArrayLike | Path | str, affine: ArrayLike | None = None) -> Maps:
        """Return the maps of a file, a DICOM directory or an array, channels last. A 3D array requires ``affine``."""
        source = Path(image) if isinstance(image, Path | str) else _create_scan(image, affine, self.plan)
        with raise_user_errors():
            batch = collate_inputs([self.preprocessing({"image": source})])
            with self._evaluator_lock:
                (output,) = self._evaluator.predict(batch)
        return Maps.from_data(output)

    def to_onnx(self, path: Path | str, *, novelty: bool = False) -> None:
        """Write the network, head and single-pass calibration as a graph. See :func:`evseg.export.onnx.write_onnx`."""
        calibration = load_single_pass_calibration(self.bundle_root, bool(self.calibration.members))
        network = add_novelty_output(self.network, bundle_root=self.bundle_root)
        write_onnx(Path(path), network, head=self.head, calibration=calibration, plan=self.plan, novelty=novelty)
