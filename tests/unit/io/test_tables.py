import pytest

from evseg.io.tables import find_columns, read_table
from evseg.utils.errors import UserError

HEADINGS = ("image", "imagepath")


def read_image_table(path):
    return read_table(path, lambda row: bool(find_columns(row, HEADINGS)))


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_preamble_comments_and_blank_rows_are_skipped(delimiter, tmp_path):
    text = "Title\nid,Image Path\n1, a.png\u200b \n\n# comment\n2\n".replace(",", delimiter)
    (tmp_path / "table.csv").write_text(text, encoding="utf-8-sig")
    table = read_image_table(tmp_path / "table.csv")
    assert list(table.rows) == [3, 6]
    assert table.get_cells(table.find_column(HEADINGS)) == ["a.png", ""]
    assert table.get_cells(table.find_column(["split"])) == ["", ""]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"image,image_path", "duplicate columns for image"),
        (b'image\n"' + b"a" * 2**18, "quotes"),
        (b"\xff\xfe", "UTF-8"),
    ],
    ids=["duplicate", "unclosed_quote", "utf16"],
)
def test_invalid_table_is_rejected(content, message, tmp_path):
    (tmp_path / "table.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_image_table(tmp_path / "table.csv").find_column(HEADINGS)
