import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from evseg.io.mask_encoding import infer_mask_classes
from evseg.io.mask_kinds import MaskStatistics
from evseg.io.masks import decode_mask, read_mask
from evseg.plan import MaskEncoding
from evseg.utils.errors import UserError

CLASSES = np.zeros((32, 40), np.uint8)
CLASSES[4:14, 5:17] = 1
CLASSES[17:29, 20:35] = 2
FOREGROUND = (CLASSES > 0).astype(np.uint8)


def create_palette_image(indices, colors):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.array(colors, np.uint8).tobytes())
    return image


def write_and_decode(path, mask, kind=None, ignore=None):
    """Return the class indices under the inferred encoding, and the exported class values."""
    (mask if isinstance(mask, Image.Image) else Image.fromarray(mask)).save(path)
    scan = read_mask(path)
    encoding, class_values, *_ = infer_mask_classes([MaskStatistics.from_mask(path, scan)], kind, ignore)
    return decode_mask(scan.pixels[0], encoding, path)[0], class_values


BINARY_MASKS = {
    "0_1.png": FOREGROUND,
    "0_255.png": FOREGROUND * 255,
    "1_bit.png": FOREGROUND > 0,
    "palette.png": create_palette_image(FOREGROUND, [(0, 0, 0), (128, 0, 0)]),
    "gray_rgb.bmp": np.dstack([FOREGROUND * 255] * 3),
    "color.png": np.array([(0, 0, 0), (0, 200, 0)], np.uint8)[FOREGROUND],
    "float.tif": FOREGROUND.astype(np.float32),
    "16_bit.png": FOREGROUND.astype(np.uint16) * 65535,
    "anti_aliased.png": (178.5 * FOREGROUND + gaussian_filter(76.5 * FOREGROUND, 0.7)).round().astype(np.uint8),
    "compressed.jpg": FOREGROUND * 255,
}


@pytest.mark.parametrize("file_name", BINARY_MASKS)
def test_binary_formats_decode_identically(file_name, tmp_path):
    classes, class_values = write_and_decode(tmp_path / file_name, BINARY_MASKS[file_name])
    np.testing.assert_array_equal(classes, FOREGROUND)
    assert class_values == [0, 1]


@pytest.mark.parametrize(
    ("mask", "expected_values"),
    [
        (np.array([0, 4, 300], np.uint16)[CLASSES], [0, 4, 300]),
        (create_palette_image(CLASSES, [(0, 0, 0), (200, 0, 0), (0, 9, 0)]), [0, 1, 2]),
        (np.array([(0, 0, 0), (0, 0, 200), (200, 0, 0)], np.uint8)[CLASSES], [0, 1, 2]),
    ],
)
def test_multi_class_formats_decode_identically(mask, expected_values, tmp_path):
    classes, class_values = write_and_decode(tmp_path / "mask.png", mask)
    np.testing.assert_array_equal(classes, CLASSES)
    assert class_values == expected_values


@pytest.mark.parametrize("has_palette", [False, True])
def test_value_255_is_ambiguous_unless_ignored(has_palette, tmp_path):
    mask = np.array([0, 1, 255], np.uint8)[CLASSES]
    if has_palette:
        mask = create_palette_image(mask, [(0, 0, 0), (128, 0, 0), *[(9, 9, 9)] * 253, (224, 224, 192)])
    with pytest.raises(UserError, match=r"\{0, 1, 255\}.*--ignore_value 255"):
        write_and_decode(tmp_path / "mask.png", mask)
    classes, _ = write_and_decode(tmp_path / "mask.png", mask, ignore=255)
    np.testing.assert_array_equal(classes, np.array([0, 1, -1])[CLASSES])


def test_instance_ids_require_an_explicit_kind(tmp_path):
    statistics = [MaskStatistics(tmp_path / f"{count}.png", dict.fromkeys(range(count), 1)) for count in (3, 5)]
    with pytest.raises(UserError, match=r"5\.png.*--masks instances or --masks classes"):
        infer_mask_classes(statistics)
    encoding, class_values, *_ = infer_mask_classes(statistics, "instances")
    classes, instances = decode_mask(CLASSES.astype(np.int32), encoding, "mask")
    assert class_values == [0, 1]
    np.testing.assert_array_equal(classes, FOREGROUND)
    np.testing.assert_array_equal(instances, CLASSES)


@pytest.mark.parametrize(
    ("mask", "message"), [(0 * CLASSES, r"only \{0\}"), (CLASSES * np.float32(1.3), "non-integer values up to 2.6")]
)
def test_invalid_mask_is_rejected(mask, message, tmp_path):
    with pytest.raises(UserError, match=message):
        write_and_decode(tmp_path / "mask.tif", mask)


@pytest.mark.parametrize("kind", ["binary", "classes"])
def test_values_outside_the_encoding_are_rejected(kind):
    with pytest.raises(UserError, match=r"mask: contains the values \{0, 1, 2\}"):
        decode_mask(CLASSES.astype(np.int32), MaskEncoding(kind=kind), "mask")
