import numpy as np
import pytest
import tifffile

from evseg.io.reader import read_file
from evseg.io.slides import Slide, has_tissue, is_slide
from evseg.io.tiff import list_unread_scenes
from evseg.utils.errors import UserError

PIXELS = np.random.default_rng(0).integers(0, 256, (68, 100, 3), np.uint8)
TILES = {"tile": (32, 32), "compression": "zlib"}
LEICA_DESCRIPTION = """<?xml version="1.0"?>
<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01"><collection sizeX="200000" sizeY="100000"><image>
<creationDate>2020-01-01T00:00:00Z</creationDate><device model="SCN400" version="1"/>
<pixels sizeX="100" sizeY="68"><dimension sizeX="100" sizeY="68" r="0" ifd="0"/>
<dimension sizeX="50" sizeY="34" r="1" ifd="1"/></pixels>
<view sizeX="50000" sizeY="34000" offsetX="60000" offsetY="20000"/>
<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings><illuminationSettings>
<numericalAperture>0.4</numericalAperture><illuminationSource>brightfield</illuminationSource></illuminationSettings>
</scanSettings></image></collection></scn>"""


def test_slide_regions_and_spacing(tmp_path):
    description = "Aperio Image Library\n|MPP = 0.62"
    tifffile.imwrite(tmp_path / "slide.svs", PIXELS, description=description, metadata=None, **TILES)
    slide = Slide(tmp_path / "slide.svs")
    assert slide.size == (100, 68)
    assert slide.spacing == pytest.approx((0.00062, 0.00062))
    np.testing.assert_array_equal(slide.read_region((10, 20, 50, 44), (40, 24)), PIXELS[20:44, 10:50])
    halves = [slide.read_region((left, 0, left + 50, 68), (25, 34)) for left in (0, 50)]
    np.testing.assert_array_equal(np.hstack(halves), slide.read_region((0, 0, 100, 68), (50, 34)))


def test_slide_is_cropped_to_its_bounds(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.scn", bigtiff=True) as tiff:
        tiff.write(PIXELS, description=LEICA_DESCRIPTION, metadata=None, **TILES)
        tiff.write(PIXELS[::2, ::2], metadata=None, **TILES)
    slide = Slide(tmp_path / "a.scn")
    assert slide.size == (100, 68)
    np.testing.assert_array_equal(slide.read_region((0, 0, 100, 68), (100, 68)), PIXELS)
    np.testing.assert_array_equal(slide.read_region((20, 10, 100, 68), (40, 29)), PIXELS[10::2, 20::2])


def test_header_that_crashes_openslide_is_a_user_error(tmp_path):
    description = LEICA_DESCRIPTION.replace("<objective>20</objective>", "")
    tifffile.imwrite(tmp_path / "a.scn", PIXELS, description=description, metadata=None, bigtiff=True, **TILES)
    with pytest.raises(UserError, match=r"a\.scn: cannot be read"):
        Slide(tmp_path / "a.scn")


@pytest.mark.parametrize("bit_depth", [8, 12, 16])
@pytest.mark.parametrize("layout", ["interleaved", "planar", "pages", "alpha", "plain"])
def test_subifd_pyramid_equals_the_plain_image(layout, bit_depth, tmp_path):
    white_level = 2**bit_depth - 1
    pixels = PIXELS.copy()
    pixels[:16, :16] //= 32  # a dark region must keep the scale of the whole slide
    stored = (pixels * (white_level / 255)).round().astype(np.min_scalar_type(white_level))
    levels = [stored, stored[::2, ::2]]
    options = {"photometric": "minisblack" if layout == "pages" else "rgb", **TILES}
    if layout in ("planar", "pages"):
        levels = [np.moveaxis(level, -1, 0) for level in levels]
    if layout == "planar":
        options["planarconfig"] = "separate"
    if layout == "alpha":
        levels = [np.pad(level, ((0, 0), (0, 0), (0, 1)), constant_values=white_level) for level in levels]
    axes = {"planar": "SYX", "pages": "CYX"}.get(layout, "YXS")
    metadata = {"axes": axes, "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5} if layout != "plain" else None
    path = tmp_path / "a.tif"
    with tifffile.TiffWriter(path, ome=layout != "plain") as tiff:
        tiff.write(levels[0], subifds=1, metadata=metadata, resolution=(2e4, 2e4), resolutionunit=3, **options)
        tiff.write(levels[1], subfiletype=1, metadata=None, **options)

    assert is_slide(path)
    slide = Slide(path)
    assert slide.spacing == pytest.approx((0.0005, 0.0005))
    np.testing.assert_array_equal(slide.read_region((10, 20, 100, 68), (90, 48)), pixels[20:, 10:])
    np.testing.assert_array_equal(slide.read_region((0, 0, 100, 68), (50, 34)), pixels[::2, ::2])
    scan = slide.read_scan((0, 0, 8, 8), (8, 8))
    np.testing.assert_array_equal(np.moveaxis(scan.pixels, 0, -1), stored[:8, :8], strict=True)
    assert scan.white_level == white_level


def test_jpeg_tiles_are_rgb(tmp_path):
    pixels = np.full((64, 96, 3), (200, 90, 160), np.uint8)
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        tiff.write(pixels, subifds=1, tile=(32, 32), compression="jpeg")
        tiff.write(pixels[::2, ::2], subfiletype=1, tile=(32, 32), compression="jpeg")
    region = Slide(tmp_path / "a.ome.tif").read_region((0, 0, 96, 64), (96, 64))
    np.testing.assert_allclose(region, pixels.astype(int), atol=2)


@pytest.mark.parametrize("has_vendor_metadata", [False, True])
def test_untiled_label_page_does_not_hide_the_slide(has_vendor_metadata, tmp_path):
    path = tmp_path / "a.tif"
    xmp = b'<iScan Magnification="20" ScanRes="0.465"/>'
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        tags = [(700, "B", len(xmp), xmp, True)] * has_vendor_metadata
        tiff.write(PIXELS[:20, :30], description="Label Image", extratags=tags, metadata=None)
        for level in range(2):
            description = f"level={level} mag={20 / 2**level} quality=95"
            tiff.write(PIXELS[:: 2**level, :: 2**level], description=description, metadata=None, **TILES)
    assert is_slide(path)
    assert list_unread_scenes(path) == []
    slide = Slide(path)
    np.testing.assert_array_equal(slide.read_region((0, 0, *slide.size), slide.size), PIXELS)
    assert slide.spacing == (pytest.approx((0.000465,) * 2) if has_vendor_metadata else None)


def test_pyramidal_z_stack_is_a_volume(tmp_path):
    planes = np.zeros((5, 64, 64), np.uint8)
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        tiff.write(planes, subifds=1, metadata={"axes": "ZYX"}, **TILES)
        tiff.write(planes[:, ::2, ::2], subfiletype=1, **TILES)
    assert not is_slide(tmp_path / "a.ome.tif")
    assert read_file(tmp_path / "a.ome.tif").shape == (64, 64, 5)


@pytest.mark.parametrize("glass", [(255, 255, 255), (244, 240, 244), (225, 228, 226)])
@pytest.mark.parametrize("stain", [(230, 150, 200), (90, 60, 150), (130, 130, 130)])
def test_faint_tissue_differs_from_glass(stain, glass):
    illumination = np.linspace(0.97, 1, 64)[:, None, None]
    thumbnail = illumination * glass - np.random.default_rng(0).uniform(0, 2, (64, 64, 3))
    assert not has_tissue(thumbnail.astype(np.uint8))
    thumbnail[30:33, 30:33] *= (np.array(stain) / 255) ** 0.1
    assert has_tissue(thumbnail.astype(np.uint8))


@pytest.mark.parametrize("color", [(252, 242, 249), (99, 99, 99)])
def test_uniform_tissue_is_detected(color):
    assert has_tissue(np.full((4, 4, 3), color, np.uint8))
