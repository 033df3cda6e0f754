import numpy as np
import pytest
import tifffile
from annotation_files import (
    create_contour,
    create_feature,
    write_features,
    write_slicer_segmentation,
    write_structure_set,
)
from dicom_files import write_series
from helpers import write_image, write_volume

from evseg.data import find_labeled_cases
from evseg.data.cases import read_labeled_case


def count_foreground(cases):
    return {case.name: int((read_labeled_case(case)[1].pixels > 0).sum()) for case in cases}


@pytest.mark.parametrize(
    ("image_directory", "label_directory", "options"),
    [
        ("images", "labels", {}),
        (".", ".", {}),
        ("a", "a", {"image_pattern": "a/*", "label_pattern": "a/*.geojson"}),
    ],
)
def test_geojson_pairs_by_name(image_directory, label_directory, options, tmp_path):
    for width, name in enumerate(("x", "y.ome"), 1):
        write_image(tmp_path / image_directory / f"{name}.tif", np.zeros((8, 8), np.uint8))
        write_features(tmp_path / label_directory / f"{name}.geojson", create_feature((0, 0, width, 3), "gland"))
    assert list(count_foreground(find_labeled_cases(tmp_path, **options)).values()) == [3, 6]


def test_slicer_segmentation_pairs_with_the_image_beside_it(tmp_path):
    write_volume(tmp_path / "x.nii.gz", np.zeros((4, 4, 4), np.uint8), np.eye(4))
    write_slicer_segmentation(tmp_path / "x.seg.nrrd", np.ones((1, 2, 3)), [("a", 1, 0)], np.eye(4))
    assert count_foreground(find_labeled_cases(tmp_path)) == {"x": 6}


def test_geojson_among_images_is_no_image(tmp_path):
    for directory in ("images", "labels"):
        write_image(tmp_path / directory / "x.png", np.eye(8, dtype=np.uint8))
    write_features(tmp_path / "images/x.geojson")
    assert count_foreground(find_labeled_cases(tmp_path)) == {"x": 8}


@pytest.mark.parametrize(
    ("series_path", "label_path"),
    [("images/{}", "labels/{}_rtstruct.dcm"), ("{}", "{}/RS.1.2.3"), ("study/{}", "contours/{}.dcm")],
)
def test_structure_sets_pair_by_name_or_reference(series_path, label_path, tmp_path):
    for width, name in enumerate("xy", 1):
        paths = write_series(tmp_path / series_path.format(name), np.zeros((3, 8, 8), np.int16), PatientID=name)
        contours = {"GTV": [create_contour((0, 3), (0, width), 1)], "BODY": [create_contour((0, 8), (0, 8), 1)]}
        write_structure_set(tmp_path / label_path.format(name), paths[0], contours)
    cases = find_labeled_cases(tmp_path, segments="gtv, heart")
    assert count_foreground(cases) == {"x": 3, "y": 6}
    assert len({case.patient for case in cases}) == 2


def test_each_region_of_a_slide_is_a_case(tmp_path):
    pixels = np.full((600, 800, 3), 255, np.uint8)
    pixels[310:330, 520:550] = 0
    (tmp_path / "images").mkdir()
    with tifffile.TiffWriter(tmp_path / "images/s.svs") as writer:
        for step in (1, 2):
            writer.write(pixels[::step, ::step], tile=(64, 64), description="Aperio |MPP = 0.5", metadata=None)
    regions = [create_feature(box, "Region*") for box in ((0, 0, 50, 40), (500, 300, 540, 380))]
    write_features(tmp_path / "labels/s.geojson", *regions, create_feature((520, 310, 550, 330), "gland"))
    cases = find_labeled_cases(tmp_path)
    assert count_foreground(cases) == {"s_x0_y0": 0, "s_x500_y300": 400}
    assert cases[0].patient == cases[1].patient is not None
    scan, mask = read_labeled_case(cases[1])
    np.testing.assert_array_equal(mask.pixels[0], scan.pixels[0] == 0)
    assert scan.spacing == (0.0005, 0.0005)
