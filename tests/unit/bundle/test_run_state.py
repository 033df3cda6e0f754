from pathlib import Path

import pytest
from monai.bundle import ConfigParser

from evseg.bundle import run_state
from evseg.bundle.running_config import RunningConfig
from evseg.bundle.templates import read_template
from evseg.data.cases import Case
from evseg.data.split import Split
from evseg.utils.errors import UserError
from evseg.utils.files import write_json

TEMPLATE = read_template("glas_segmentation", "train")
CASES = [Case(name, (), fingerprint=name) for name in "abcd"]
SPLIT = Split(train=CASES[1:], validation=CASES[:1])
STORED_CONFIG = TEMPLATE | {"epochs": 3}


@pytest.fixture
def resume_run(tmp_path):
    """Store an unfinished run with ``STORED_CONFIG``, and return a function that resumes it."""
    state = run_state.create_run_state(RunningConfig(Path(), STORED_CONFIG), {}, SPLIT)
    write_json(tmp_path / run_state.RUN_STATE_PATH, state)

    def load_entries(config, cases=CASES, overwrite=False):
        parser = ConfigParser({"output_dir": tmp_path, "cases": cases, "overwrite": overwrite})
        return run_state.load_unfinished_run(RunningConfig(Path(), config), parser)

    return load_entries


def test_new_and_changed_defaults_do_not_prevent_resuming(resume_run, monkeypatch):
    new_template = TEMPLATE | {"new_option": 1, "weight_decay": 0.5, "loss": TEMPLATE["loss"] | {"new_keyword": 1}}
    monkeypatch.setattr(run_state, "read_template", lambda bundle, step: new_template)
    entries = resume_run(new_template | {"epochs": 3})
    assert entries["split"] == SPLIT
    assert entries["running_config"].is_resumed
    assert (entries["weight_decay"], entries["loss"]) == (TEMPLATE["weight_decay"], TEMPLATE["loss"])


@pytest.mark.parametrize(
    ("config", "cases", "difference"),
    [
        (TEMPLATE, CASES, "epochs"),
        (STORED_CONFIG | {"loss": TEMPLATE["loss"] | {"kl_pixels": 1}}, CASES, "loss::kl_pixels"),
        (STORED_CONFIG, CASES[1:], "its data"),
    ],
)
def test_changed_setting_or_data_requires_overwrite(config, cases, difference, resume_run):
    with pytest.raises(UserError, match=rf"differs in {difference}\."):
        resume_run(config, cases)
    assert resume_run(config, cases, overwrite=True) == {}


def test_learning_rate_may_change(resume_run):
    entries = resume_run(STORED_CONFIG | {"learning_rate": 1e-5})
    assert entries["running_config"].config["learning_rate"] == 1e-5
