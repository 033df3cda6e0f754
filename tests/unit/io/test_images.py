import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from evseg.io.images import read_image
from evseg.utils.errors import UserError

RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
CHANNELS_FIRST = np.moveaxis(RGB, -1, 0)
RGBA = np.dstack([RGB, np.full((6, 9), 255, np.uint8)])
WRITERS = {
    "rgb.png": lambda path: Image.fromarray(RGB).save(path),
    "rgba.png": lambda path: Image.fromarray(RGBA).save(path),
    "rgba.tif": lambda path: Image.fromarray(RGBA).save(path),
    "UPPER.BMP": lambda path: Image.fromarray(RGB).save(path),
    "planar.tiff": lambda path: tifffile.imwrite(path, CHANNELS_FIRST, photometric="rgb", planarconfig="separate"),
}


@pytest.mark.parametrize("file_name", WRITERS)
def test_rgb_formats_decode_to_the_same_pixels(file_name, tmp_path):
    WRITERS[file_name](tmp_path / file_name)
    np.testing.assert_array_equal(read_image(tmp_path / file_name).pixels, CHANNELS_FIRST)


def test_palette_image_is_read_as_rgb(tmp_path):
    image = Image.fromarray(np.arange(54, dtype=np.uint8).reshape(6, 9))
    image.putpalette(RGB.tobytes())
    image.save(tmp_path / "palette.png")
    np.testing.assert_array_equal(read_image(tmp_path / "palette.png").pixels, CHANNELS_FIRST)


def test_16_bit_rgb_is_not_truncated(tmp_path):
    pixels = RGB.astype(np.uint16) * 16
    (tmp_path / "image.png").write_bytes(imagecodecs.png_encode(pixels))
    tifffile.imwrite(tmp_path / "image.tif", pixels)
    for file_name in ("image.png", "image.tif"):
        np.testing.assert_array_equal(read_image(tmp_path / file_name).pixels, np.moveaxis(pixels, -1, 0))


def test_orientation_tag_is_applied(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "image.png", exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / "image.png").pixels, CHANNELS_FIRST)


def test_spacing_is_read_from_microscopy_metadata_only(tmp_path):
    gray = RGB[..., 0]
    tifffile.imwrite(tmp_path / "a.ome.tif", gray, metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25})
    tifffile.imwrite(tmp_path / "imagej.tif", gray, imagej=True, resolution=(2, 4), metadata={"unit": "um"})
    tifffile.imwrite(tmp_path / "plain.tif", gray, resolution=(300, 300))
    assert read_image(tmp_path / "a.ome.tif").spacing == pytest.approx((0.00025, 0.0005))
    assert read_image(tmp_path / "imagej.tif").spacing == pytest.approx((0.00025, 0.0005))
    assert read_image(tmp_path / "plain.tif").spacing is None


@pytest.mark.parametrize("suffix", [".gif", ".ppm", ".jp2", ".j2k"])
def test_further_lossless_formats(suffix, tmp_path):
    Image.fromarray(RGB).save(tmp_path / f"image{suffix}")
    np.testing.assert_array_equal(read_image(tmp_path / f"image{suffix}").pixels, CHANNELS_FIRST)


def test_12_bit_jpeg_2000_and_ppm_are_not_truncated(tmp_path):
    pixels = RGB.astype(np.uint16) * 16
    (tmp_path / "image.jp2").write_bytes(imagecodecs.jpeg2k_encode(pixels, reversible=True))
    (tmp_path / "image.ppm").write_bytes(b"P6 9 6 65535\n" + pixels.astype(">u2").tobytes())
    for file_name in ("image.jp2", "image.ppm"):
        np.testing.assert_array_equal(read_image(tmp_path / file_name).pixels, np.moveaxis(pixels, -1, 0))


@pytest.mark.parametrize("suffix", [".gif", ".png", ".webp"])
def test_animation_is_rejected(suffix, tmp_path):
    Image.fromarray(RGB).save(tmp_path / f"a{suffix}", save_all=True, append_images=[Image.fromarray(~RGB)])
    with pytest.raises(UserError, match="is an animation"):
        read_image(tmp_path / f"a{suffix}")


def test_image_above_the_size_limit_is_rejected(tmp_path):
    Image.new("1", (8000, 8000)).save(tmp_path / "large.png")
    with pytest.raises(UserError, match=r"8000 x 8000.*tiled TIFF"):
        read_image(tmp_path / "large.png")
