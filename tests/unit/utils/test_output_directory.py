import json
import os

import pytest

from evseg.utils.errors import UserError
from evseg.utils.files import write_text
from evseg.utils.output_directory import OutputDirectory
from evseg.utils.output_record import RECORD_NAME, Journal, compute_checksum


def list_names(directory):
    paths = [path.relative_to(directory) for path in directory.rglob("*")]
    return sorted(path.as_posix() for path in paths if not path.name.startswith(".evseg"))


def run_writer(directory, names, owner="predict", overwrite=False):
    outputs = OutputDirectory(directory, owner, names)
    with outputs.use(overwrite):
        outputs.remove_files()
        for name in names:
            write_text(directory / name, f"{owner} {name}")


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("kind", ["file", "directory", "dangling link", "parent is a file"])
def test_foreign_path_is_refused_before_any_write(kind, overwrite, tmp_path):
    path = tmp_path / "a/b.txt"
    if kind == "parent is a file":
        path.parent.write_text("user")
    else:
        path.parent.mkdir()
        {"file": path.touch, "directory": path.mkdir, "dangling link": lambda: path.symlink_to("missing")}[kind]()
    expected = sorted(tmp_path.rglob("*"))
    with pytest.raises(UserError, match="evseg did not write it"):
        run_writer(tmp_path, ["first.txt", "a/b.txt"], overwrite=overwrite)
    assert sorted(tmp_path.rglob("*")) == expected


def test_unlisted_file_is_recorded_but_never_replaces_a_foreign_file(tmp_path):
    (tmp_path / "user.txt").write_text("user")
    with OutputDirectory(tmp_path, "predict", []).use():
        write_text(tmp_path / "new/layer.txt", "evseg")
        with pytest.raises(UserError, match=r"user\.txt"):
            write_text(tmp_path / "user.txt", "evseg")
    run_writer(tmp_path, [])
    assert list_names(tmp_path) == ["user.txt"]
    assert (tmp_path / "user.txt").read_text() == "user"


def test_modified_output_is_replaced_only_with_overwrite_and_never_removed(tmp_path):
    run_writer(tmp_path, ["a.txt", "b.txt"])
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text(f"PREDICT {name}")  # the size is unchanged
    with pytest.raises(UserError, match=r"a\.txt: was modified.*--overwrite"):
        run_writer(tmp_path, ["a.txt"])
    run_writer(tmp_path, ["a.txt"], overwrite=True)
    assert [(tmp_path / name).read_text() for name in ("a.txt", "b.txt")] == ["predict a.txt", "PREDICT b.txt"]


def test_owners_share_a_directory_unless_their_targets_collide(tmp_path):
    run_writer(tmp_path, ["model.txt"], "train")
    run_writer(tmp_path, ["cases.txt", "metrics.txt"], "evaluate")
    with pytest.raises(UserError, match="is an output of evaluate"):
        run_writer(tmp_path, ["cases.txt"])
    run_writer(tmp_path, ["cases.txt"], overwrite=True)
    assert list_names(tmp_path) == ["cases.txt", "model.txt"]


def test_directory_is_locked_until_its_run_ends(tmp_path):
    with pytest.raises(KeyboardInterrupt), OutputDirectory(tmp_path, "train", []).use():
        with pytest.raises(UserError, match="in use by another run"):
            run_writer(tmp_path, ["a.txt"], overwrite=True)
        raise KeyboardInterrupt
    run_writer(tmp_path, ["a.txt"])
    assert list_names(tmp_path) == ["a.txt"]


def test_temporary_file_and_truncated_line_of_a_killed_run_are_removed(tmp_path):
    journal = Journal(tmp_path, "predict", [])
    journal.begin_file(tmp_path / "a/b.txt")
    journal.close()
    (tmp_path / "a").mkdir()
    (tmp_path / "a/.b.txt.1.part").write_text("incomplete")
    (tmp_path / ".user.txt.1.part").write_text("user")
    with (tmp_path / ".evseg-journal-0").open("a") as file:
        file.write('{"owner": "pre')
    run_writer(tmp_path, [])
    assert list_names(tmp_path) == [".user.txt.1.part"]


def test_record_is_valid_after_a_move_and_new_timestamps(tmp_path):
    run_writer(tmp_path / "old", ["a.txt"])
    moved = (tmp_path / "old").rename(tmp_path / "new")
    os.utime(moved / "a.txt", (0, 0))
    run_writer(moved, ["b.txt"])
    assert list_names(moved) == ["b.txt"]


def test_record_entry_outside_the_directory_is_ignored(tmp_path):
    path = tmp_path / "user.txt"
    path.write_text("user")
    run_writer(tmp_path / "out", [])
    files = {name: [compute_checksum(path)] for name in ("../user.txt", str(path))}
    entry = {"owner": "predict", "files": files, "results": {}}
    (tmp_path / "out" / RECORD_NAME).write_text(json.dumps(entry))
    run_writer(tmp_path / "out", [])
    assert path.exists()
