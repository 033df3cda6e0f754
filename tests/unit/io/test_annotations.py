"""Labels from QuPath, 3D Slicer and treatment planning systems."""

import json

import highdicom
import numpy as np
import pydicom
import pytest
import shapely
from annotation_files import (
    create_contour,
    create_feature,
    write_features,
    write_slicer_segmentation,
    write_structure_set,
)
from dicom_files import get_positions, write_series
from helpers import write_image, write_volume
from pydicom.sr.codedict import codes

from evseg.data.cases import Case, read_labeled_case
from evseg.io.geojson import read_geojson_mask
from evseg.io.mask_encoding import infer_evaluation_encoding, infer_mask_classes
from evseg.io.mask_kinds import MaskStatistics
from evseg.io.masks import decode_label
from evseg.io.polygons import rasterize_rings
from evseg.plan import MaskEncoding, Plan
from evseg.utils.errors import UserError

SHAPE = (10, 12)
RING = shapely.box(1, 1, 8, 8).difference(shapely.box(3, 3, 5, 5))
OBLIQUE_AFFINE = np.array([[0, -0.6, 0.9, 10], [0.7, 0, 0, -20], [0, 0.3, 1.8, 5], [0, 0, 0, 1]])


def decode_classes(mask, *names):
    return decode_label(mask, MaskEncoding(), ["background", *names], "label")[0]


def read_label(image_path, label_path, *segments):
    return read_labeled_case(Case("x", (image_path,), label_path, segments=segments))[1]


@pytest.fixture
def read_features(tmp_path):
    return lambda *features, **options: read_geojson_mask(
        write_features(tmp_path / "x.geojson", *features), SHAPE, **options
    )


@pytest.mark.parametrize("seed", range(5))
def test_rasterization_agrees_with_shapely(seed):
    polygon = shapely.convex_hull(shapely.MultiPoint(np.random.default_rng(seed).uniform(-3, 15, (6, 2))))
    mask = np.zeros(SHAPE, bool)
    box, is_inside = rasterize_rings([shapely.get_coordinates(polygon)], SHAPE)
    mask[box] = is_inside
    np.testing.assert_array_equal(mask, shapely.contains_xy(polygon, *np.indices(SHAPE)))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda feature: feature,
        lambda feature: [feature],
        lambda feature: feature["geometry"],
        lambda feature: {"type": "FeatureCollection", "features": [feature]},
        lambda feature: create_feature((0, 0, 12, 10), objectType="root", childObjects=[feature]) | {"geometry": {}},
        lambda feature: [create_feature((0, 0, 12, 10), objectType="tmaCore"), feature],
        lambda feature: [feature, create_feature(shapely.LineString([(0, 0), (9, 9)]))],
    ],
)
def test_qupath_export_forms_give_one_mask(wrap, tmp_path):
    feature = create_feature(
        shapely.MultiPolygon([RING, shapely.box(9, 0, 12, 2)]), "gland", measurements={"a": np.nan}
    )
    (tmp_path / "x.geojson").write_text(json.dumps(wrap(feature)), encoding="utf-8-sig")
    expected = np.zeros(SHAPE, int)
    expected[1:8, 1:8], expected[3:5, 3:5], expected[:2, 9:] = 1, 0, 2
    mask = read_geojson_mask(tmp_path / "x.geojson", SHAPE)
    classes, instances = decode_label(mask, MaskEncoding(), ["background", "gland"], "label")
    np.testing.assert_array_equal(classes, expected > 0)
    np.testing.assert_array_equal(instances, expected)


@pytest.mark.parametrize(
    "classification",
    [
        {"names": ["Tumor", "Positive"], "color": [1, 2, 3]},
        {"name": "Positive", "parentClass": {"name": "Tumor"}, "colorRGB": -1},
        {"name": "tumor: positive", "colorRGB": -1},
    ],
)
def test_smaller_object_lies_on_top_and_classes_match_by_name(classification, read_features):
    mask = read_features(create_feature((2, 2, 4, 4), classification), create_feature((0, 0, 6, 6), "Stroma"))
    classes = decode_classes(mask, "Tumor: Positive", "other", "stroma")
    assert np.bincount(classes.ravel()).tolist() == [84, 4, 0, 32]
    with pytest.raises(UserError, match="'Stroma', but the classes are Tumor: Positive, other"):
        decode_classes(mask, "Tumor: Positive", "other")


def test_region_and_ignore_classes_exclude_pixels(read_features):
    boxes = {"Ignore*": (0, 0, 2, 2), "Region*": (0, 0, 6, 10), "gland": (4, 0, 9, 3)}
    classes = decode_classes(read_features(*(create_feature(box, name) for name, box in boxes.items())), "gland")
    expected = np.zeros(SHAPE, int)
    expected[:3, 4:], expected[:, 6:], expected[:2, :2] = 1, -1, -1
    np.testing.assert_array_equal(classes, expected)


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        (create_feature((0, 0, 12, 10)), "unclassified object at x=0, y=0 encloses other objects"),
        (create_feature(shapely.Point(3, 3), "gland"), "is a Point"),
        (create_feature((400, 3, 420, 9), "gland"), "outside the image of 12 x 10"),
        (create_feature(RING) | {"geometry": {"type": "Polygon", "plane": {"z": 2}}}, "another z or t plane"),
        ({"shapes": []}, "no GeoJSON member"),
    ],
)
def test_ambiguous_geojson_is_refused(feature, message, read_features):
    with pytest.raises(UserError, match=message):
        read_features(create_feature(RING, "gland"), feature)


def create_statistics(*names, path="x"):
    counts = dict.fromkeys(range(len(names) + 1), 5)
    return MaskStatistics(path, counts, segment_names=dict(enumerate(names, 1)), is_annotation=True)


def test_classes_of_a_dataset_with_annotations():
    raster = MaskStatistics("y.png", {0: 5, 255: 5})
    assert infer_mask_classes([create_statistics("a", "b"), create_statistics("B")]).names == ["background", "a", "b"]
    assert infer_mask_classes([create_statistics("", "gland"), create_statistics("")]).names == ["background", "gland"]
    assert infer_mask_classes([create_statistics("gland"), raster]).encoding.kind == "binary"
    assert infer_mask_classes([create_statistics("a", "b")], "binary").names == ["background", "foreground"]
    with pytest.raises(UserError, match="unclassified object"):
        infer_mask_classes([create_statistics("", "a", "b")])
    with pytest.raises(UserError, match="the names differ: GTV, GTV1"):
        infer_mask_classes([create_statistics("GTV"), create_statistics("GTV1")])

    plan = Plan(channels=1, class_names=["background", "gland"], mean=[0], std=[1], patch=[8, 8])
    assert infer_evaluation_encoding([create_statistics("", "Tumor")], plan) == plan.masks
    with pytest.raises(UserError, match="x: contains the segment 'Stroma'"):
        infer_evaluation_encoding([create_statistics("gland", "Stroma"), raster], plan)


def test_cropped_slicer_layers_are_placed_by_their_origin(tmp_path):
    image_path = write_volume(tmp_path / "x.nii", np.zeros((9, 8, 7), np.uint8), OBLIQUE_AFFINE)
    layers = np.zeros((2, 3, 4, 5), int)
    layers[0, 1:, :, 1:], layers[1, 2, 3, 4] = 1, 1
    segments = [("tumour", 1, 1), ("liver", 1, 0)]
    path = write_slicer_segmentation(tmp_path / "x.seg.nrrd", layers, segments, OBLIQUE_AFFINE, (5, 2, -1))
    expected = np.zeros((9, 8, 7), int)
    expected[6:8, 2:6, :4], expected[7, 5, 3] = 1, 2
    mask = read_label(image_path, path, "liver", "tumour")
    np.testing.assert_array_equal(decode_classes(mask, "liver", "tumour"), expected)
    with pytest.raises(UserError, match=r"'tumour' and 'liver' overlap.*--segments"):
        read_label(image_path, path)
    for offset, message in (((7, 2, 0), "extend beyond"), ((1.5, 2, 0), "Resample")):
        write_slicer_segmentation(path, layers[0], [("liver", 1, 0)], OBLIQUE_AFFINE, offset)
        with pytest.raises(UserError, match=message):
            read_label(image_path, path)
    write_slicer_segmentation(path, np.zeros((1, 1, 1)), [("liver", 1, 0)])
    np.testing.assert_array_equal(read_label(image_path, path).pixels[0], 0 * expected)


def test_slicer_segmentation_of_a_2d_image(tmp_path):
    image_path = write_image(tmp_path / "x.png", np.zeros(SHAPE, np.uint8))
    path = write_slicer_segmentation(tmp_path / "x.seg.nrrd", np.ones((3, 2, 1)), [("a", 1, 0)], offset=(8, 1, 0))
    assert np.argwhere(read_label(image_path, path).pixels[0])[[0, -1]].tolist() == [[1, 8], [2, 10]]


@pytest.mark.parametrize(("geometric_type", "overlap_class"), [("CLOSED_PLANAR", 1), ("CLOSEDPLANAR_XOR", 0)])
def test_structure_set_with_holes_and_overlapping_rois(geometric_type, overlap_class, tmp_path):
    paths = write_series(tmp_path / "x", np.zeros((3, *SHAPE), np.int16))
    nested = [create_contour(span, span, 1) for span in ((3, 4), (0, 7), (2, 5))]
    contours = {
        "GTV": [create_contour((0, 1), (0, 2), 1)],
        "BODY": [create_contour((-5, 20), (-5, 20), height) for height in range(3)],
        "Lung": [*nested, create_contour((6, 9), (6, 9), 1)],
        "Isocenter": [[[0, 0, 0.4]]],
    }
    path = write_structure_set(tmp_path / "RS.dcm", paths[0], contours, geometric_type)
    expected = np.zeros((3, *SHAPE), int)
    expected[1, :7, :7], expected[1, 2:5, 2:5], expected[1, 3, 3] = 1, 0, 1
    expected[1, 6:9, 6:9], expected[1, 6, 6], expected[1, 0, :2] = 1, overlap_class, 2
    mask = read_label(tmp_path / "x", path, "lung", "GTV")
    np.testing.assert_array_equal(decode_classes(mask, "Lung", "GTV"), expected)
    with pytest.raises(UserError, match="'GTV' and 'BODY' overlap"):
        read_label(tmp_path / "x", path)
    with pytest.raises(UserError, match=r"none of segments=\['Heart'\]. It has 'GTV', 'BODY'"):
        read_label(tmp_path / "x", path, "Heart")


def test_contours_of_thicker_slices_are_refused(tmp_path):
    paths = write_series(tmp_path / "x", np.zeros((2, *SHAPE), np.int16))
    contours = {"a": [create_contour((1, 4), (1, 4), height) for height in range(0, 15, 3)]}
    image_path = write_volume(tmp_path / "x.nii", np.zeros((12, 10, 15), np.uint8), np.diag([-1, -1, 1, 1]))
    with pytest.raises(UserError, match="one slice in 3"):
        read_label(image_path, write_structure_set(tmp_path / "RS.dcm", paths[0], contours))


@pytest.mark.parametrize("segmentation_type", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_seg_types_of_another_writer(segmentation_type, tmp_path):
    classes = np.random.default_rng(0).integers(0, 3, (3, *SHAPE)).astype(np.uint8)
    classes[1] = 0
    keywords = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "StudyDate", "StudyTime", "StudyID")
    empty_attributes = dict.fromkeys((*keywords, "AccessionNumber"), "")
    paths = write_series(tmp_path / "x", classes, get_positions([0, 2, 4]), **empty_attributes)
    tissue = codes.SCT.Tissue
    highdicom.seg.Segmentation(
        list(map(pydicom.dcmread, paths)),
        classes,
        segmentation_type,
        [highdicom.seg.SegmentDescription(index, name, tissue, tissue, "MANUAL") for index, name in enumerate("ba", 1)],
        *(highdicom.UID(), 1, highdicom.UID(), 1, "other", "other", "1", "1"),
    ).save_as(tmp_path / "seg.dcm")
    scan, mask = read_labeled_case(Case("x", tuple(paths), tmp_path / "seg.dcm"))
    np.testing.assert_array_equal(decode_classes(mask, "b", "a"), scan.pixels[0])
