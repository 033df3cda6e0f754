"""The output files of a whole slide: pyramidal OME-TIFF maps, GeoJSON, and the report's overview and tiles."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image

from evseg.export.geojson import Annotation, extract_annotations, write_annotations
from evseg.export.objects import PredictedObject, write_object_table
from evseg.export.ome_tiff import PyramidWriter, compute_level_shapes
from evseg.export.overlays import write_overlays
from evseg.export.result import CaseResult
from evseg.export.stitching import stitch_annotations
from evseg.export.tiles import TileWriter
from evseg.export.worklist import count_pixels
from evseg.inferers.whole_slide import THUMBNAIL_DOWNSAMPLE, Block, BlockPrediction, SlidePrediction
from evseg.io.scan import Scan
from evseg.io.slides import Box, count_textured_pixels
from evseg.plan import Plan
from evseg.size_interval import SizeMargins
from evseg.transforms.postprocessing import LAYER_NAMES, Maps, get_mask_dtype
from evseg.transforms.region_layers import get_region_layer_names

_QUANTIZATION_SCALE = 255
"""A float map in [0, 1] is stored as uint8."""
_HATCH_COLOR = (200, 200, 200)
_HATCH_PERIOD = 12


class _BlockScores(NamedTuple):
    """Each score is weighted by the area after it. Dust or a tint makes a block of glass count as tissue."""

    predicted_dice: float
    foreground_area: int
    ood_score: float
    tissue_area: int


_NO_TISSUE_SCORES = _BlockScores(predicted_dice=0.0, foreground_area=1, ood_score=2.0, tissue_area=1)
"""A slide without any tissue is reported as out of distribution."""


def _get_fill_values(plan: Plan) -> dict[str, np.generic]:
    """Return the value of each exported layer in the blocks that are not analysed: no confidence, and no evidence."""
    region_values: dict[str, np.generic] = {}
    for mask_name, probability_name in get_region_layer_names(plan.get_region_indices()).values():
        region_values |= {mask_name: np.False_, probability_name: np.float32(0)}
    return region_values | {
        "seg": get_mask_dtype(plan.class_values).type(plan.class_values[0]),
        "confidence": np.float32(0),
        "uncertainty": np.float32(1),
        "review": np.False_,
        "analysed": np.False_,
    }


def _encode_layer(layer: NDArray[Any]) -> NDArray[Any]:
    if layer.dtype.kind == "f":
        return (layer * _QUANTIZATION_SCALE + 0.5).astype(np.uint8)
    return layer.astype(np.uint8) if layer.dtype.kind == "b" else layer


def _decode_layer(layer: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    return layer / np.float32(_QUANTIZATION_SCALE) if dtype.kind == "f" else layer.astype(dtype)


class _SlideWriter:
    """Accumulates the pyramids, the overview and the statistics of one slide while its blocks are inferred."""

    def __init__(self, prediction: SlidePrediction, plan: Plan, temporary_file: IO[bytes]) -> None:
        self._prediction = prediction
        self._plan = plan
        width, height = prediction.slide.size
        self._fill_values = _get_fill_values(plan)
        if prediction.has_novelty:
            self._fill_values["novelty"] = np.float32(0)
        self._pyramids = {}
        for layer_name, fill_value in self._fill_values.items():
            encoded = _encode_layer(np.array([fill_value]))
            self._pyramids[layer_name] = PyramidWriter((height, width), encoded.dtype, encoded[0], temporary_file)
        overview_height, overview_width = compute_level_shapes(height, width)[-1]
        self._overview = Image.new("RGB", (overview_width, overview_height), "white")
        self._pixel_counts: Counter[str] = Counter()
        self._tile_margins: list[tuple[float, ...]] = []
        self._block_scores: list[_BlockScores] = []
        self._objects: list[PredictedObject] | None = [] if prediction.has_instances else None

    def _add_to_overview(self, block: Block) -> None:
        slide = self._prediction.slide
        scale = np.divide(self._overview.size, slide.size)
        left, top, right, bottom = (np.tile(scale, 2) * block.box).round().astype(int).tolist()
        size = (max(right - left, 1), max(bottom - top, 1))
        needs_higher_resolution = self._overview.width * THUMBNAIL_DOWNSAMPLE > slide.size[0]
        pixels = slide.read_region(block.box, size) if needs_higher_resolution else block.thumbnail
        self._overview.paste(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR), (left, top))

    def _add_prediction(self, prediction: BlockPrediction, tissue_area: int) -> None:
        for row, column, maps in prediction.tiles:
            self._pixel_counts.update(count_pixels(maps, self._plan))
            if maps.size_margins is not None:
                self._tile_margins.append(maps.size_margins.pixels)
            for layer_name, layer in (maps.get_layers() | {"analysed": np.ones(maps.seg.shape, bool)}).items():
                self._pyramids[layer_name].add_tile(row, column, _encode_layer(layer))
        maps = prediction.maps
        foreground_count = int(np.count_nonzero(maps.seg != self._plan.class_values[0]))
        scores = _BlockScores(maps.predicted_dice, 1 + foreground_count, maps.strangeness, 1 + tissue_area)
        self._block_scores.append(scores)

    def _extract_annotations(self, prediction: BlockPrediction) -> Iterator[Annotation]:
        def to_slide_coordinates(points: NDArray[np.float64]) -> NDArray[np.float64]:
            return ((points + prediction.origin) * self._prediction.downsample).round(1)

        for annotation in extract_annotations(prediction.maps, self._plan):
            yield annotation._replace(geometry=shapely.transform(annotation.geometry, to_slide_coordinates))

    def _process_blocks(self) -> Iterator[tuple[Box, Iterator[Annotation]]]:
        for block in self._prediction:
            self._add_to_overview(block)
            if block.prediction is not None:
                self._add_prediction(block.prediction, count_textured_pixels(block.thumbnail))
                yield block.box, self._extract_annotations(block.prediction)

    def _record_objects(self, annotations: Iterator[Annotation]) -> Iterator[Annotation]:
        for annotation in annotations:
            geometry, class_index, uncertainty, _ = annotation
            if self._objects is not None and class_index is not None:
                self._objects.append(
                    PredictedObject(class_index, geometry.area, geometry.centroid.coords[0], uncertainty)
                )
            yield annotation

    def write(self, name: str, case_directory: Path) -> tuple[CaseResult, dict[str, int]]:
        spacing = self._prediction.spacing
        annotations = self._record_objects(stitch_annotations(self._process_blocks()))
        write_annotations(case_directory / f"{name}.geojson", annotations, self._plan, self._prediction.has_instances)
        layers: dict[str, Any] = {}
        for layer_name, pyramid in self._pyramids.items():
            smallest_level = pyramid.write(case_directory / f"{name}_{layer_name}.ome.tif", spacing)
            layers[layer_name] = _decode_layer(smallest_level, self._fill_values[layer_name].dtype)

        is_skipped = ~layers.pop("analysed")
        layers["uncertainty"][is_skipped] = 0  # the overview hatches these blocks instead
        overview = np.array(self._overview)
        overview[is_skipped & (np.indices(is_skipped.shape, np.int16).sum(0) % _HATCH_PERIOD == 0)] = _HATCH_COLOR
        note = f"{is_skipped.mean():.0%} of the slide is bare glass and was not analysed." if is_skipped.any() else None

        dice_scores, foreground_areas, ood_scores, tissue_areas = np.transpose(
            self._block_scores or [_NO_TISSUE_SCORES]
        )
        predicted_dice = float(np.average(dice_scores, weights=foreground_areas))
        order = ood_scores.argsort()
        ood_score = float(ood_scores[order][tissue_areas[order].cumsum().searchsorted(tissue_areas.sum() / 2)])
        layers = {layer_name: layer for layer_name, layer in layers.items() if layer_name in LAYER_NAMES}
        # A margin is linear in the expected error. It was calibrated on images, so it is an estimate for a slide.
        margins = SizeMargins(tuple(np.sum(self._tile_margins, 0).tolist()), False) if self._tile_margins else None
        maps = Maps(**layers, predicted_dice=predicted_dice, strangeness=ood_score, size_margins=margins)
        scan = Scan(np.moveaxis(overview, -1, 0), note=note)
        result = CaseResult(name, scan, maps, self._plan, spacing, self._objects)
        write_object_table(result, case_directory)
        tile_writer = TileWriter(self._prediction.slide, self._pyramids, Image.fromarray(overview), self._plan)
        write_overlays(result, case_directory, tile_writer.write(case_directory))
        return result, self._pixel_counts or count_pixels(maps, self._plan)


def write_slide(
    prediction: SlidePrediction, name: str, plan: Plan, case_directory: Path
) -> tuple[CaseResult, dict[str, int]]:
    """Write a slide's files while iterating over its blocks.

    Returns:
        The result at the overview's resolution, and :func:`count_pixels` of the tissue blocks at full resolution.
    """
    # The system's temporary directory can be too small for a slide's tiles, or be held in memory.
    case_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=case_directory.parent) as temporary_file:
        return _SlideWriter(prediction, plan, temporary_file).write(name, case_directory)
