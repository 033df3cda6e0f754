import numpy as np
import pytest
import SimpleITK
import tifffile
from PIL import Image, ImageOps

from evseg.data.cases import Case, read_labeled_case
from evseg.data.fingerprints import compute_fingerprints
from evseg.io.reader import read_file
from evseg.io.tiff import list_unread_scenes
from evseg.transforms import Preprocessd
from evseg.utils.errors import UserError
from evseg.utils.files import read_json
from evseg.utils.resources import SHIPPED_MODEL

PLANES = np.random.default_rng(0).poisson(200, (7, 12, 10)).astype(np.uint16)
RGB = np.random.default_rng(0).integers(0, 256, (12, 10, 3), np.uint8)
GLAND_PLAN = read_json(SHIPPED_MODEL / "configs/inference.json")["plan"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "image.tif"


def create_case(path, mask, **options):
    tifffile.imwrite(path.with_name("mask.tif"), mask.astype(np.uint8), **options)
    return Case("image", (path,), path.with_name("mask.tif"))


@pytest.mark.parametrize(
    ("unit", "size"),
    [
        *((unit, 0.5) for unit in ("\\u00B5m", "\\u03bcm", "um", "micron", "Microns", "micrometer", "micrometres")),
        ("nm", 500),
        ("\\u00C5", 5000),
        ("millimeters", 0.0005),
    ],
)
def test_imagej_unit_spellings(unit, size, path):
    tifffile.imwrite(path, RGB, imagej=True, resolution=(1 / size,) * 2, metadata={"unit": unit})
    assert read_file(path).spacing == pytest.approx((0.0005, 0.0005))


@pytest.mark.parametrize("unit", ["pixel", "inch"])
def test_imagej_print_and_pixel_units_give_no_spacing(unit, path):
    tifffile.imwrite(path, RGB, imagej=True, resolution=(300, 300), metadata={"unit": unit})
    assert read_file(path).spacing is None


def test_jpeg_compressed_ome_tiff_keeps_its_spacing(path):
    tifffile.imwrite(path, RGB, ome=True, compression="jpeg", metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25})
    assert read_file(path).spacing == pytest.approx((0.00025, 0.0005))


@pytest.mark.parametrize("pixels_per_cm", [28.35, 118, 472, 1e8])
def test_implausible_pixel_size_requires_the_option(pixels_per_cm, path):
    tifffile.imwrite(path, RGB, imagej=True, resolution=(pixels_per_cm,) * 2, metadata={"unit": "cm"})
    data = {"image": read_file(path), "image_source": path}
    with pytest.raises(UserError, match=r"image\.tif: declares a pixel size.*--pixel_size"):
        Preprocessd("image", GLAND_PLAN)(data)
    assert Preprocessd("image", GLAND_PLAN, pixel_size=0.62)(data)["image"].shape == (3, 6, 5)


@pytest.mark.parametrize("channel_count", [2, 3, 4, 5, 7])
@pytest.mark.parametrize("channel_axis", [0, -1])
def test_undeclared_axis_is_channels_for_a_2d_mask_or_model(channel_count, channel_axis, path):
    expected = PLANES[:channel_count]
    tifffile.imwrite(path, np.moveaxis(expected, 0, channel_axis))
    case = create_case(path, PLANES[0] > 200)
    scan, _ = read_labeled_case(case)
    np.testing.assert_array_equal(scan.pixels, expected)
    plan = GLAND_PLAN | {"channels": channel_count, "mean": [0] * channel_count, "std": [1] * channel_count}
    np.testing.assert_array_equal(Preprocessd("image", plan)({"image": read_file(path)})["image_scan"].pixels, expected)


@pytest.mark.parametrize("slice_count", [2, 3, 4, 7])
def test_undeclared_axis_is_slices_for_a_stack_of_masks(slice_count, path):
    planes = PLANES[:slice_count]
    tifffile.imwrite(path, planes)
    case = create_case(path, planes > 200, photometric="minisblack")
    scan, mask = read_labeled_case(case)
    np.testing.assert_array_equal(scan.pixels[0], planes.T)
    np.testing.assert_array_equal(mask.pixels[0], planes.T > 200)
    tifffile.imwrite(path.with_name("copy.tif"), planes)
    assert compute_fingerprints(case, scan) == compute_fingerprints(Case("copy", (path.with_name("copy.tif"),)))


def test_mask_of_three_undeclared_planes_is_rejected(path):
    tifffile.imwrite(path, PLANES[:3])
    with pytest.raises(UserError, match=r"mask\.tif: its 3 planes could be channels or slices"):
        read_labeled_case(create_case(path, PLANES[:3] > 200))


def test_saturated_pixel_does_not_make_a_channel_alpha(path):
    pixels = np.dstack([RGB, RGB[..., 0] // 2])
    pixels[0, 0, 3] = 255
    tifffile.imwrite(path, pixels)
    assert len(read_file(path).pixels) == 4


@pytest.mark.parametrize("write", [tifffile.imwrite, lambda path, pixels: Image.fromarray(pixels).save(path)])
def test_transparency_is_composited(write, path):
    pixels = np.dstack([RGB, np.full(RGB.shape[:2], 255, np.uint8)])
    pixels[:8, :, 3] = 0
    write(path, pixels)
    np.testing.assert_array_equal(np.moveaxis(read_file(path).pixels, 0, -1), np.where(pixels[..., 3:], RGB, 255))


@pytest.mark.parametrize("slice_count", [3, 7])
@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "resolution": (2, 4), "metadata": {"axes": "ZYX", "unit": "um", "spacing": 3}},
        {"ome": True, "metadata": {"axes": "ZYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 3}},
    ],
)
def test_declared_stack_is_a_volume_with_spacing(options, slice_count, path):
    planes = PLANES[:slice_count]
    tifffile.imwrite(path, planes, photometric="minisblack", **options)
    scan, mask = read_labeled_case(create_case(path, planes > 200, photometric="minisblack"))
    np.testing.assert_array_equal(scan.pixels[0].T, SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path)))
    assert scan.spacing == pytest.approx((0.0005, 0.00025, 0.003))
    assert mask.shape == scan.shape
    with pytest.raises(UserError, match="is 2D with size"):
        read_labeled_case(create_case(path, planes[0] > 200))


@pytest.mark.parametrize("axes", ["ZCYX", "CZYX", "ZYXC"])
def test_hyperstack_axis_orders(axes, path):
    expected = np.stack([PLANES, PLANES + 1])
    array = expected.transpose(["CZYX".index(axis) for axis in axes])
    tifffile.imwrite(path, array, metadata={"axes": axes})
    np.testing.assert_array_equal(read_file(path).pixels, expected.transpose(0, 3, 2, 1))


def test_stack_written_page_by_page(path):
    for plane in PLANES:
        tifffile.imwrite(path, plane, append=True)
    np.testing.assert_array_equal(read_file(path).pixels[0], PLANES.T)


def test_label_stack_with_a_lookup_table_keeps_all_slices(path):
    labels = (PLANES % 3).astype(np.uint8)
    colormap = np.tile(np.arange(256, dtype=np.uint16) * 256, (3, 1))
    tifffile.imwrite(path, labels, imagej=True, colormap=colormap, metadata={"axes": "ZYX"})
    np.testing.assert_array_equal(read_file(path, is_mask=True).pixels[0], labels.T)


@pytest.mark.parametrize("options", [{"imagej": True, "metadata": {"axes": "TZYX"}}, {}])
def test_time_series_and_two_undeclared_axes_are_rejected(options, path):
    tifffile.imwrite(path, np.stack([PLANES, PLANES]), **options)
    with pytest.raises(UserError, match=r"only channels \(C\) and slices \(Z\)"):
        read_file(path)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_tag_matches_pillow(orientation, path):
    tifffile.imwrite(path, RGB, extratags=[(274, "H", 1, orientation)])
    with Image.open(path) as file:
        expected = np.array(ImageOps.exif_transpose(file))
    np.testing.assert_array_equal(np.moveaxis(read_file(path).pixels, 0, -1), expected)


@pytest.mark.parametrize(("tile", "expected"), [(None, ["scene 2"]), ((16, 16), [])])
def test_further_series_is_a_scene_except_in_a_scanner_file(tile, expected, path):
    tifffile.imwrite(path, RGB, tile=tile)
    tifffile.imwrite(path, RGB[:5], append=True)
    assert list_unread_scenes(path) == expected
