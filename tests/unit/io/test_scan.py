import numpy as np
import pytest

from evseg.io.scan import Scan, composite_on_white, get_white_level, validate_scan
from evseg.utils.errors import UserError


@pytest.mark.parametrize(
    ("maximum", "dtype", "expected"),
    [(1, "u1", 255), (1.2, "f4", 1), (200, "f4", 255), (4000, "u2", 4095), (20000, "u2", 65535), (70000, "i4", 70000)],
)
def test_white_level(maximum, dtype, expected):
    assert get_white_level(np.array([0, maximum], dtype)) == expected


def test_transparent_pixels_are_composited_on_white():
    pixels = np.array([[[10, 10]], [[0, 255]]], np.uint8)
    assert composite_on_white(pixels).tolist() == [[[255, 10]]]


def test_validation_converts_to_native_byte_order():
    pixels = validate_scan(Scan(np.array([[[1, 300]]], ">i2")), "source").pixels
    assert pixels.dtype.isnative
    assert pixels.tolist() == [[[1, 300]]]


@pytest.mark.parametrize(("values", "message"), [([np.nan, np.inf, 0], "2 NaN or infinite"), ([1j], "complex128")])
def test_validation_rejects_non_finite_and_complex_values(values, message):
    with pytest.raises(UserError, match=f"source: .*{message}"):
        validate_scan(Scan(np.array([[values]])), "source")
