import json

import numpy as np
from skimage.measure import points_in_poly

from evseg.export.geojson import extract_annotations, write_geojson
from evseg.io.scan import Scan


def rasterize_geometry(geometry, shape):
    pixel_centers = np.argwhere(np.ones(shape))[:, ::-1] + 0.5
    polygons = [geometry["coordinates"]] if geometry["type"] == "Polygon" else geometry["coordinates"]
    ring_counts = sum(points_in_poly(pixel_centers, ring) for polygon in polygons for ring in polygon)
    return ring_counts.reshape(shape) % 2


def test_features_contain_each_object_with_its_holes(create_result, tmp_path):
    seg = np.zeros((20, 30), np.uint8)
    seg[0:12, 3:15] = 1
    seg[4:7, 6:10] = 0
    seg[15:, 22:] = 1
    uncertainty = np.where(np.indices(seg.shape)[0] < 13, 0.25, 0.5)
    write_geojson(create_result(seg, uncertainty=uncertainty, review=seg == 0), tmp_path)

    masks = {}
    for feature in json.loads((tmp_path / "x.geojson").read_text())["features"]:
        properties = feature["properties"]
        key = (properties["classification"]["name"], properties["measurements"]["uncertainty"])
        masks[key] = rasterize_geometry(feature["geometry"], seg.shape)
    np.testing.assert_array_equal(masks.pop(("gland", 0.25)) + masks.pop(("gland", 0.5)), seg)
    (review_mask,) = masks.values()
    np.testing.assert_array_equal(review_mask, seg == 0)


def test_touching_instances_are_separate_annotations(create_result, plan):
    instances = np.repeat([[1, 1, 3, 3]], 4, axis=0).astype(np.int32)
    maps = create_result(np.ones((4, 4), np.uint8), instances=instances).maps
    bounds = [annotation.geometry.bounds for annotation in extract_annotations(maps, plan)]
    assert bounds == [(0, 0, 2, 4), (2, 0, 4, 4)]


def test_noisy_mask_is_reproduced_by_its_many_objects(create_result, tmp_path):
    seg = (np.random.default_rng(0).random((20, 30)) < 0.4).astype(np.uint8)
    write_geojson(create_result(seg, review=np.zeros(seg.shape, bool)), tmp_path)
    features = json.loads((tmp_path / "x.geojson").read_text())["features"]
    assert len(features) > 40
    np.testing.assert_array_equal(sum(rasterize_geometry(item["geometry"], seg.shape) for item in features), seg)


def test_volume_is_skipped(create_result, tmp_path):
    seg = np.ones((3, 3, 3), np.uint8)
    write_geojson(create_result(seg, scan=Scan(seg[None], np.eye(4))), tmp_path)
    assert not list(tmp_path.iterdir())


def test_novel_region_has_its_own_class(create_result, tmp_path):
    novelty = np.zeros((8, 9), np.float32)
    novelty[2:5, 3:7] = 0.9
    review = (novelty > 0) | np.eye(8, 9, dtype=bool)
    write_geojson(create_result(np.zeros((8, 9), np.uint8), novelty=novelty, review=review), tmp_path)
    features = json.loads((tmp_path / "x.geojson").read_text())["features"]
    geometries = {feature["properties"]["classification"]["name"]: feature["geometry"] for feature in features}
    np.testing.assert_array_equal(rasterize_geometry(geometries["novel"], (8, 9)), novelty > 0)
    np.testing.assert_array_equal(rasterize_geometry(geometries["review"], (8, 9)), review)
