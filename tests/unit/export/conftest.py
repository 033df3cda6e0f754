import tempfile

import numpy as np
import pytest
import tifffile
from PIL import Image

from evseg.calibration.conformal import ReviewThreshold
from evseg.export.ome_tiff import PyramidWriter, compute_level_shapes
from evseg.export.overlays import write_overlays
from evseg.export.result import CaseResult
from evseg.export.tiles import TileWriter
from evseg.export.worklist import create_case_row, sort_rows, write_worklist
from evseg.io.scan import Scan
from evseg.io.slides import Slide
from evseg.plan import Plan
from evseg.transforms.postprocessing import Maps

REVIEW = ReviewThreshold("uncertainty", 0.5, 0.8, 12, 0.1)


@pytest.fixture
def plan():
    return Plan(channels=3, class_names=["background", "gland"], mean=[0] * 3, std=[1] * 3, patch=[16, 16])


@pytest.fixture
def create_result(plan):
    """Return a factory of results for a mask. By default the scan is a grey image, and the review region is empty."""

    def create(seg, *, name="x", scan=None, spacing=None, plan=plan, **overrides):
        layers = {
            "confidence": np.full(seg.shape, 0.75, np.float32),
            "uncertainty": np.zeros(seg.shape, np.float32),
            "review": np.zeros(seg.shape, bool),
            "predicted_dice": 0.9,
        }
        scan = scan or Scan(np.full((3, *seg.shape), 200, np.uint8))
        return CaseResult(name, scan, Maps(seg, **layers | overrides), plan, spacing)

    return create


@pytest.fixture
def write_report(plan, tmp_path):
    """Return a function that writes the report of some results, and returns its directory."""

    def write(*results, name="maps", review=REVIEW, extra_rows=(), slide_index=None):
        for result in results:
            write_overlays(result, tmp_path / name / result.name, slide_index)
        rows = sort_rows([*(create_case_row(result, review) for result in results), *extra_rows])
        write_worklist(tmp_path / name, rows, plan=results[0].plan if results else plan, review=review, model_name="m")
        return tmp_path / name

    return write


@pytest.fixture
def slide_report(create_result, write_report, plan, tmp_path):
    """The report of a white 1100 x 4300 slide at 0.5 um, whose tile rows 0 and 1 and columns 3 and 4 were analysed.

    Its one object is dark, in rows 412 to 611 and columns 1848 to 2047: it crosses one tile edge and ends at another.
    """
    seg = np.zeros((1100, 4300), np.uint8)
    seg[412:612, 1848:2048] = 1
    novel = np.zeros_like(seg)
    novel[100:120, 2400:2440] = 1
    pixels = np.array([(255, 255, 255), (60, 0, 60)], np.uint8)[seg]
    tifffile.imwrite(tmp_path / "slide.tif", pixels, tile=(256, 256), compression="zlib")
    maps = {"seg": seg, "uncertainty": 255 * novel, "review": seg | novel, "novelty": 255 * novel}
    fill_values = {"uncertainty": 255}
    with tempfile.TemporaryFile() as temporary_file:
        pyramids = {name: PyramidWriter(seg.shape, np.uint8, fill_values.get(name, 0), temporary_file) for name in maps}
        for name, pyramid in pyramids.items():
            for row, column in ((0, 3), (0, 4), (1, 3), (1, 4)):
                pyramid.add_tile(row, column, maps[name][512 * row :, 512 * column :][:512, :512])
            pyramid.write(tmp_path / f"{name}.ome.tif", None)
        assert len(compute_level_shapes(*seg.shape)) == 3
        overview = Image.fromarray(pixels).reduce(4)
        slide_index = TileWriter(Slide(tmp_path / "slide.tif"), pyramids, overview, plan).write(tmp_path / "maps/x")
    scan = Scan(np.moveaxis(np.asarray(overview), -1, 0))
    return write_report(create_result(seg[::4, ::4], scan=scan, spacing=(0.0005, 0.0005)), slide_index=slide_index)
