from pathlib import Path

import nibabel
import numpy as np
import pytest

from evseg.io.geometry import check_aligned, from_canonical, get_canonical_shape, to_canonical
from evseg.io.scan import Scan
from evseg.utils.errors import UserError


def test_canonical_conversion_inverts_a_reorientation():
    volume = np.arange(24, dtype=np.int16).reshape(2, 3, 4)
    reoriented = nibabel.Nifti1Image(volume, np.eye(4)).as_reoriented([[2, -1], [0, 1], [1, -1]])
    scan = Scan(np.asarray(reoriented.dataobj)[None], reoriented.affine)
    assert get_canonical_shape(scan) == volume.shape != scan.shape
    np.testing.assert_array_equal(to_canonical(scan.pixels, scan)[0], volume)
    np.testing.assert_array_equal(from_canonical(volume, scan), scan.pixels[0])


def test_alignment_check_compares_shape_and_affine():
    pixels = np.zeros((1, 2, 3, 4))
    reference = Scan(pixels, np.eye(4))
    check_aligned(Scan(pixels, np.eye(4) + 1e-3), Path("mask"), reference, Path("image"))
    with pytest.raises(UserError, match=r"mask: its size \(1, 3, 4\)"):
        check_aligned(Scan(pixels[:, 1:], np.eye(4)), Path("mask"), reference, Path("image"))
    with pytest.raises(UserError, match="mask: its affine"):
        check_aligned(Scan(pixels, np.diag([2, 1, 1, 1])), Path("mask"), reference, Path("image"))
