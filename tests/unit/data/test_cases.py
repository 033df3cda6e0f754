from pathlib import Path

import pytest

from evseg.data.cases import Case, list_files, make_unique_names, read_labeled_case
from evseg.utils.errors import UserError


def test_listing_is_in_natural_order_without_hidden_files_outputs_or_symlink_cycles(tmp_path):
    for name in ("a10.png", "a2.png", ".a.png", "__MACOSX/a.png", "maps/cases.csv", "maps/report.html", "b/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b/cycle").symlink_to(tmp_path)
    assert list_files(tmp_path) == [tmp_path / name for name in ("a2.png", "a10.png", "b/c.png")]


def test_colliding_stems_get_unique_names():
    paths = [Path("root", name) for name in ("a/x.png", "b/x.png", "a/x.bmp", "a/y.png", "z.png", "Z.png")]
    assert make_unique_names(paths, Path("root")) == ["a_x_png", "b_x", "a_x_bmp", "y", "z_png_5", "Z_png_6"]


def test_layout_problem_is_raised_before_reading():
    with pytest.raises(UserError, match=r"^has no mask$"):
        read_labeled_case(Case("a", (Path("a.png"),), problem="has no mask"))


def test_image_and_mask_errors_are_raised_together(tmp_path):
    with pytest.raises(UserError, match=r"image\.png: cannot be read.*\n.*mask\.png: cannot be read"):
        read_labeled_case(Case("a", (tmp_path / "image.png",), tmp_path / "mask.png"))
