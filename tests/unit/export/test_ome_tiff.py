import io

import numpy as np
import tifffile

from evseg.export.ome_tiff import PyramidWriter, compute_level_shapes


def test_level_shapes_are_halved_and_rounded_up():
    assert compute_level_shapes(101, 4099) == [(101, 4099), (51, 2050), (26, 1025)]


def test_unordered_tiles_give_a_pyramid_with_fill_value_and_spacing(tmp_path):
    generator = np.random.default_rng(0)
    expected = np.full((600, 2100), 7, np.uint8)
    expected[512:, 2048:] = generator.integers(0, 5, (88, 52))
    expected[:512, 512:1024] = generator.integers(0, 5, (512, 512))
    writer = PyramidWriter(expected.shape, np.uint8, 7, io.BytesIO())
    writer.add_tile(1, 4, expected[512:, 2048:])
    writer.add_tile(0, 1, expected[:512, 512:1024])
    smallest_level = writer.write(tmp_path / "x.ome.tif", (0.0005, 0.00062))

    with tifffile.TiffFile(tmp_path / "x.ome.tif") as tiff:
        full, half_resolution_level = (level.asarray() for level in tiff.series[0].levels)
        assert 'PhysicalSizeX="0.62' in tiff.ome_metadata
        assert 'PhysicalSizeY="0.5' in tiff.ome_metadata
    np.testing.assert_array_equal(full, expected)
    np.testing.assert_array_equal(half_resolution_level, expected[::2, ::2])
    np.testing.assert_array_equal(smallest_level, half_resolution_level)
