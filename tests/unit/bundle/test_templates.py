import json

import pytest

from evseg.bundle.config_tree import find_references
from evseg.bundle.options import find_component_problems
from evseg.bundle.templates import STEPS, generate_config, read_template
from evseg.utils.resources import BUNDLES_DIRECTORY


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("bundle", sorted(path.name for path in BUNDLES_DIRECTORY.iterdir()))
class TestBuiltInConfig:
    def test_equals_generated_config(self, bundle, step):
        stored_text = json.dumps(read_template(bundle, step), indent=1)
        assert stored_text == json.dumps(generate_config(bundle, step), indent=1), "Run scripts/write_bundles.py."

    def test_has_valid_references_and_keywords(self, bundle, step):
        config = read_template(bundle, step)
        assert find_references(config) <= config.keys()
        assert [problem for key, value in config.items() for problem in find_component_problems(key, value)] == []
