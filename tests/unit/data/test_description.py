import json

import pytest

from evseg.data.description import plan_regions, read_dataset_description
from evseg.io.mask_encoding import MaskClasses
from evseg.plan import MaskEncoding, parse_plan
from evseg.utils.errors import UserError


def describe_labels(directory, labels):
    (directory / "dataset.json").write_text(json.dumps({"labels": labels}))
    return read_dataset_description(directory)


@pytest.mark.parametrize(
    ("regions", "expected_names"),
    [
        ({"whole": [1, 2, 3], "core": [2, 3], "enhancing": [3]}, ["whole_only", "core_only", "enhancing"]),
        ({"kidney": [1, 2, 3], "masses": [2, 3], "tumor": [2]}, ["kidney_only", "tumor", "masses_only"]),
        ({"whole": [1, 2, 3], "enhancing": [3]}, ["class_1", "class_2", "enhancing"]),
    ],
)
def test_each_value_of_a_region_is_a_named_class(regions, expected_names, tmp_path):
    description = describe_labels(tmp_path, {"background": 0, **regions, "ignore": 4})
    assert description.class_names == dict(enumerate(["background", *expected_names, "ignore"]))
    assert description.regions == regions


def test_lists_of_one_value_are_plain_classes(tmp_path):
    assert describe_labels(tmp_path, {"background": [0], "a": [1]}) == ({0: "background", 1: "a"}, [], {})


@pytest.mark.parametrize("values", [[], [0, 1], [1, "x"], [[1]]])
def test_invalid_region_is_refused(values, tmp_path):
    with pytest.raises(UserError, match=r"dataset\.json: .*label"):
        describe_labels(tmp_path, {"background": 0, "a": values})


def test_regions_keep_only_the_classes_in_the_masks(tmp_path):
    description = describe_labels(tmp_path, {"background": 0, "whole": [2, 4], "core": 4})
    classes = MaskClasses(MaskEncoding(kind="classes", values=[0, 2]), [0, 1], ["background", "whole_only"], "")
    assert plan_regions(description, classes).fields == {"regions": [{"name": "whole", "values": [1]}]}


def test_plan_refuses_a_region_of_unknown_classes():
    plan = {"channels": 1, "class_names": ["a", "b"], "mean": [0], "std": [1], "patch": [8, 8]}
    with pytest.raises(UserError, match=r"'whole' has the values \[1, 2\]"):
        parse_plan(plan | {"regions": [{"name": "whole", "values": [1, 2]}]})
