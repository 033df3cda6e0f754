import csv
import json

import numpy as np
import pytest
import tifffile
import torch
from monai.inferers import SimpleInferer
from monai.transforms import Compose, KeepLargestConnectedComponentd
from PIL import Image

from evseg.calibration.conformal import ReviewThreshold
from evseg.calibration.stored import Calibration
from evseg.data.inputs import find_inputs
from evseg.data.loaders import InferenceLoader
from evseg.engines import Evaluator
from evseg.handlers import export
from evseg.handlers.export import ClassificationExportHandler, ExportHandler
from evseg.inferers.whole_slide import WholeSlideInferer
from evseg.networks.heads import EvidentialHead
from evseg.plan import Plan
from evseg.transforms.instances import SeparateInstances
from evseg.transforms.postprocessing import EvidentialActivationsd
from evseg.transforms.preprocessing import LoadScand, Preprocessd
from evseg.utils.errors import UserError

PLAN = Plan(channels=3, class_names=["bright", "dark"], mean=[0.5] * 3, std=[0.25] * 3, patch=[16, 16])
COMPONENTS = {
    "plan": PLAN,
    "head": EvidentialHead(classes=2),
    "calibration": Calibration(review=ReviewThreshold("uncertainty", 0.5, 0.8, 12, 0.1)),
}


def create_network():
    """Dark pixels are foreground, and almost black pixels are instance cores."""
    network = torch.nn.Conv2d(3, 3, 1)
    with torch.no_grad():
        network.weight.copy_(torch.tensor([1.0, -1, -1]).view(3, 1, 1, 1))
        network.bias.copy_(torch.tensor([0.0, 0, -5]))
    return network


def create_evaluator(directory, handler_class, network, postprocessing=None, **options):
    dataset = find_inputs(directory, output_dir=directory / "out", channels=3)
    preprocessing = Compose([LoadScand(keys="image"), Preprocessd(keys="image", plan=PLAN)])
    dataloader = InferenceLoader(dataset=dataset, preprocessing=preprocessing)
    handler = handler_class(output_dir=directory / "out", dataloader=dataloader, **COMPONENTS, **options)
    return Evaluator(
        device=torch.device("cpu"),
        val_data_loader=dataloader,
        network=network,
        inferer=SimpleInferer(),
        postprocessing=postprocessing,
        val_handlers=[handler],
    )


def create_exporter(directory, *transforms, **options):
    postprocessing = Compose([EvidentialActivationsd(keys="pred", **COMPONENTS), *transforms])
    return create_evaluator(directory, ExportHandler, create_network(), postprocessing, **options)


def write_image(path):
    """The image has two dark objects, of 20 pixels and of 1 pixel."""
    pixels = np.full((10, 12, 3), 255, np.uint8)
    pixels[:4, :5] = pixels[9, 9] = 0
    Image.fromarray(pixels).save(path)


def write_slide(path, pixels):
    tifffile.imwrite(path, pixels, tile=(256, 256), description="Aperio Image Library\n|MPP = 0.5", metadata=None)


def read_rows(directory):
    return {row["case"]: row for row in csv.DictReader((directory / "out/cases.csv").read_text().splitlines())}


def test_every_case_is_exported_once_per_run(tmp_path):
    for index in range(10):  # more than one buffer
        write_image(tmp_path / f"{index}.png")
    evaluator = create_exporter(tmp_path, formats=["geojson"])
    evaluator.run()
    evaluator.run()
    assert len((tmp_path / "out/cases.csv").read_text().splitlines()) == 11
    assert {row["size_dark"] for row in read_rows(tmp_path).values()} == {"21"}
    expected_names = [f"{index}{suffix}" for index in range(10) for suffix in (".geojson", "_source.json")]
    assert sorted(path.name for path in tmp_path.glob("out/*/*")) == expected_names


def test_additional_postprocessing_affects_the_files(tmp_path):
    write_image(tmp_path / "x.png")
    create_exporter(tmp_path, KeepLargestConnectedComponentd(keys="pred")).run()
    with Image.open(tmp_path / "out/x/x_seg.png") as image:
        assert np.array(image).sum() == 20
    assert read_rows(tmp_path)["x"]["size_dark"] == "20"


def test_read_and_write_errors_are_raised_after_the_other_cases(tmp_path, monkeypatch):
    def write_or_fail(result, _):
        if result.name == "rejected":
            raise KeyError("header")

    monkeypatch.setitem(export.WRITERS, "geojson", write_or_fail)
    write_image(tmp_path / "rejected.png")
    write_image(tmp_path / "valid.png")
    (tmp_path / "corrupt.png").write_text("not an image")
    with pytest.raises(UserError, match=r"corrupt\.png.*\n.*rejected\.png.*KeyError"):
        create_exporter(tmp_path).run()
    statuses = [(name, row["status"]) for name, row in read_rows(tmp_path).items()]
    assert statuses == [("valid", "familiar"), ("corrupt", "failed"), ("rejected", "failed")]
    assert (tmp_path / "out/report.html").exists()


def test_slide_has_pyramids_and_stitched_instances(tmp_path):
    pixels = np.full((256, 1100, 3), 244, np.uint8)
    pixels[50:150, 400:700] = 60
    pixels[70:130, 420:540] = pixels[70:130, 600:680] = 0  # two cores; the first crosses a block boundary
    write_slide(tmp_path / "s.svs", pixels)
    create_exporter(tmp_path, slides=WholeSlideInferer(block=512), separate=SeparateInstances()).run()

    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/s/s_seg.ome.tif"), pixels[..., 0] < 128)
    confidence = tifffile.imread(tmp_path / "out/s/s_confidence.ome.tif")
    assert (confidence[:, 1024:] == 0).all()
    assert (confidence[:, :400] == 254).all()
    features = json.loads((tmp_path / "out/s/s.geojson").read_text())["features"]
    assert [feature["properties"]["classification"]["name"] for feature in features] == ["dark", "dark"]
    row = read_rows(tmp_path)["s"]
    assert (row["status"], row["guarantee"]) == ("familiar", "no")
    assert float(row["size_dark"]) == pytest.approx(100 * 300 * 0.0005**2)


def test_slide_without_tissue_is_out_of_distribution(tmp_path):
    write_slide(tmp_path / "s.svs", np.full((256, 256, 3), 244, np.uint8))
    create_exporter(tmp_path).run()
    assert read_rows(tmp_path)["s"]["status"] == "unfamiliar"


def test_unknown_format_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"formats must be one of.*'jpeg'"):
        ExportHandler(output_dir=tmp_path, dataloader=None, formats=["jpeg"], **COMPONENTS)


def test_classification_rows_are_in_input_order_and_include_errors(tmp_path):
    Image.new("RGB", (16, 16), "black").save(tmp_path / "a.png")
    (tmp_path / "b.png").write_text("not an image")
    Image.new("RGB", (16, 16), "white").save(tmp_path / "c.png")
    network = torch.nn.Sequential(create_network(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    with pytest.raises(UserError, match=r"b\.png"):
        create_evaluator(tmp_path, ClassificationExportHandler, network).run()

    rows = read_rows(tmp_path)
    assert [(name, row["class"]) for name, row in rows.items()] == [("a", "dark"), ("b", ""), ("c", "bright")]
    assert ",".join(rows["a"]) == "case,class,confidence,uncertainty,probability_bright,probability_dark,problem"
    assert float(rows["a"]["uncertainty"]) == pytest.approx(2 / (np.exp(6) + np.exp(-6) + 2), rel=1e-3)
    assert rows["a"]["confidence"] == rows["a"]["probability_dark"]
    assert "cannot be read" in rows["b"]["problem"]
