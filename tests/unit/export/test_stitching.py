import shapely

from evseg.export.geojson import Annotation
from evseg.export.stitching import stitch_annotations

LEFT_BLOCK = (0, 0, 10, 10)
RIGHT_BLOCK = (10, 0, 20, 10)


def test_split_objects_are_merged_and_touching_objects_remain_separate():
    expected = [Annotation(shapely.box(5, 0, 15, 4), 1, 0.1), Annotation(shapely.box(7, 4, 13, 9), 1, 0.2)]
    stitched = stitch_annotations([(LEFT_BLOCK, expected), (RIGHT_BLOCK, expected)])
    for actual, original in zip(sorted(stitched, key=lambda item: item.uncertainty), expected, strict=True):
        assert actual.geometry.equals(original.geometry)


def test_different_classes_are_not_merged():
    geometry = shapely.box(5, 2, 15, 4)
    blocks = [(LEFT_BLOCK, [Annotation(geometry, 1, 0.1)]), (RIGHT_BLOCK, [Annotation(geometry, 2, 0.1)])]
    assert sorted((item.class_index, item.geometry.area) for item in stitch_annotations(blocks)) == [(1, 10), (2, 10)]


def test_object_in_a_halo_is_yielded_once():
    annotations = [Annotation(shapely.box(12, 2, 15, 4), 1, 0.1)]
    assert list(stitch_annotations([(LEFT_BLOCK, annotations), (RIGHT_BLOCK, annotations)])) == annotations


def test_clipped_novel_region_stays_novel():
    annotations = [Annotation(shapely.box(5, 0, 15, 4), None, 0.9, is_novel=True)]
    stitched = stitch_annotations([(LEFT_BLOCK, annotations), (RIGHT_BLOCK, annotations)])
    assert [(item.is_novel, item.geometry.area) for item in stitched] == [(True, 20), (True, 20)]
