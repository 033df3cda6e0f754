from pathlib import Path

import pytest

from evseg.io.paths import get_stem, get_suffix


@pytest.mark.parametrize(
    ("name", "stem", "suffix"),
    [("a.b.PNG", "a.b", ".png"), ("scan.NII.GZ", "scan", ".nii.gz"), ("a.tar.gz", "a.tar", ".gz"), ("IM1", "IM1", "")],
)
def test_stem_and_suffix(name, stem, suffix):
    assert (get_stem(Path(name)), get_suffix(Path(name))) == (stem, suffix)
