import errno
import math
from fractions import Fraction

import pytest
import torch

from evseg.utils import files
from evseg.utils.errors import UserError


@pytest.mark.parametrize(
    ("error", "expected_type"), [(OSError(errno.ENOSPC, "No space left"), UserError), (KeyError(), KeyError)]
)
def test_failed_write_preserves_previous_file(error, expected_type, tmp_path):
    path = tmp_path / "output/file.txt"
    files.write_text(path, "previous")
    with pytest.raises(expected_type), files.open_atomic(path) as file:
        file.write(b"partial")
        raise error
    assert path.read_text() == "previous"
    assert list(path.parent.iterdir()) == [path]


def test_nan_is_written_as_json_null(tmp_path):
    files.write_json(tmp_path / "metrics.json", {"iou": 0.5, "subset": {"mue": math.nan}})
    assert files.read_json(tmp_path / "metrics.json") == {"iou": 0.5, "subset": {"mue": None}}


def test_csv_merges_columns_and_escapes_formulas(tmp_path):
    rows = [{"case": "=1+1", "iou": -1 / 3, "_private": 1}, {"case": "b", "iou": math.nan, "count": 2}]
    files.write_csv(tmp_path / "cases.csv", rows)
    assert (tmp_path / "cases.csv").read_text().splitlines() == ["case,iou,count", "'=1+1,-0.333333,", "b,,2"]


@pytest.mark.parametrize("read_file", [files.read_json, files.read_tensors])
def test_corrupt_file_error_names_the_path(read_file, tmp_path):
    (tmp_path / "corrupt").write_text("{")
    with pytest.raises(UserError, match="/corrupt: "):
        read_file(tmp_path / "corrupt")


def test_checkpoint_may_contain_only_tensors(tmp_path):
    path = tmp_path / "model.pt"
    files.write_tensors(path, {"weight": torch.arange(3)})
    assert files.read_tensors(path)["weight"].tolist() == [0, 1, 2]
    files.write_tensors(path, {"weight": Fraction(1, 2)})
    with pytest.raises(UserError, match="objects other than tensors"):
        files.read_tensors(path)


def test_only_known_format_versions_are_accepted(tmp_path):
    for version in (1, files.FORMAT_VERSION):
        files.check_format_version(version, tmp_path)
    for version in (None, files.FORMAT_VERSION + 1):
        with pytest.raises(UserError, match=f"has format version {version}"):
            files.check_format_version(version, tmp_path)


def test_missing_checkpoint_is_not_reported_as_corrupt(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        files.read_tensors(tmp_path / "density.pt")
