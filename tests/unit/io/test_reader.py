import numpy as np
import pytest
from PIL import Image

from evseg.io.reader import read_file, read_scan
from evseg.utils.errors import UserError


def test_channel_files_are_concatenated_if_aligned(tmp_path):
    paths = [tmp_path / f"{channel}.png" for channel in range(3)]
    for channel, path in enumerate(paths):
        Image.new("L", (4, 5 if channel == 2 else 3), channel).save(path)
    np.testing.assert_array_equal(read_scan(paths[:2]).pixels, [np.zeros((3, 4)), np.ones((3, 4))])
    with pytest.raises(UserError, match=r"2\.png: its size"):
        read_scan(paths)


@pytest.mark.parametrize("file_name", ["corrupt.png", "corrupt.tif", "corrupt.nii.gz", "corrupt.nrrd"])
def test_corrupt_file_raises_a_user_error(file_name, tmp_path):
    (tmp_path / file_name).write_text("invalid content")
    with pytest.raises(UserError, match=f"{file_name}: cannot be read"):
        read_file(tmp_path / file_name)
