from copy import deepcopy

import pytest

from evseg.bundle import config_tree
from evseg.bundle.config_tree import APPEND, MISSING

CONFIG = {"epochs": 1, "patch": [8, 8], "handlers": [{"_target_": "A", "every": 1}]}


@pytest.mark.parametrize(
    ("edited", "expected_edits"),
    [
        (CONFIG, {}),
        ({"seed": 0, "patch": [8, 8], "handlers": CONFIG["handlers"]}, {("epochs",): MISSING, ("seed",): 0}),
        (CONFIG | {"patch": [8, 16]}, {("patch",): [8, 16]}),
        (CONFIG | {"handlers": [{"_target_": "A", "every": 2}]}, {("handlers", 0, "every"): 2}),
        (CONFIG | {"handlers": [{"_target_": "B"}]}, {("handlers", 0): {"_target_": "B"}}),
        (CONFIG | {"handlers": [*CONFIG["handlers"], "@extra"]}, {("handlers", APPEND): ["@extra"]}),
        (CONFIG | {"handlers": []}, {("handlers",): []}),
    ],
)
def test_edits_reproduce_the_edited_config(edited, expected_edits):
    edits = config_tree.find_edits(CONFIG, edited)
    assert edits == expected_edits
    config = deepcopy(CONFIG)
    for path, value in edits.items():
        config_tree.set_value(config, path, value)
    assert config == edited


def test_ids_accept_both_separators_and_list_indices():
    path = config_tree.parse_id("handlers#0::every")
    assert config_tree.get_value(CONFIG, path) == 1
    assert config_tree.format_id((*path, APPEND)) == "handlers::0::every"


@pytest.mark.parametrize("config_id", ["absent", "handlers::1", "epochs::key", "handlers::key"])
def test_absent_id_is_missing(config_id):
    assert config_tree.get_value(CONFIG, config_tree.parse_id(config_id)) is MISSING


def test_dependencies_follow_references_expressions_and_macros():
    config = {"a": ["@b::key"], "b": {"key": "$len(@c) + @a[0]"}, "c": "%d", "d": "user@unused", "unused": "@a"}
    assert config_tree.find_dependencies(config, ["a", "absent"]) == ["a", "b", "c", "d"]
