import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK

from evseg.io.paths import list_data_files
from evseg.io.reader import read_scan
from evseg.io.volumes import read_volume
from evseg.utils.errors import UserError

VOLUME = np.arange(24, dtype=np.int16).reshape(2, 3, 4)


def test_nifti_channels_come_first_and_spacing_is_in_millimetres(tmp_path):
    image = nibabel.Nifti1Image(np.stack([VOLUME, -VOLUME], -1), np.diag([500, 500, 2000, 1]))
    image.header.set_xyzt_units("micron")
    nibabel.save(image, tmp_path / "volume.nii.gz")
    scan = read_volume(tmp_path / "volume.nii.gz")
    np.testing.assert_array_equal(scan.pixels, [VOLUME, -VOLUME])
    assert scan.spacing == pytest.approx((0.5, 0.5, 2))


@pytest.mark.parametrize("space", ["LPS", "left-posterior-superior"])
def test_nrrd_affine_is_converted_to_ras(space, tmp_path):
    header = {"space": space, "space directions": np.diag([-1.0, -2, 3]), "space origin": [4, 5, 6]}
    nrrd.write(str(tmp_path / "volume.nrrd"), VOLUME, header)
    scan = read_volume(tmp_path / "volume.nrrd")
    np.testing.assert_array_equal(scan.pixels[0], VOLUME)
    np.testing.assert_array_equal(scan.affine, nibabel.affines.from_matvec(np.diag([1, 2, 3]), [-4, -5, 6]))


def test_two_channel_axes_are_rejected(tmp_path):
    nibabel.save(nibabel.Nifti1Image(np.zeros((2,) * 5, np.uint8), np.eye(4)), tmp_path / "volume.nii")
    with pytest.raises(UserError, match="at most one channel axis"):
        read_volume(tmp_path / "volume.nii")


@pytest.mark.parametrize("suffix", [".mha", ".mhd", ".nhdr", ".hdr", ".img"])
def test_formats_written_by_itk_match_nifti(suffix, tmp_path):
    image = SimpleITK.GetImageFromArray(VOLUME)
    image.SetSpacing((0.5, 0.7, 2.5))
    image.SetOrigin((4, -5, 6))
    image.SetDirection(SimpleITK.Euler3DTransform((0, 0, 0), 0.1, 0.2, 0.3).GetMatrix())
    for name in ("reference.nii", f"volume{suffix}"):
        SimpleITK.WriteImage(image, tmp_path / name)
    expected, actual = read_scan([tmp_path / "reference.nii"]), read_scan([tmp_path / f"volume{suffix}"])
    np.testing.assert_array_equal(actual.pixels, expected.pixels)
    np.testing.assert_allclose(actual.affine, expected.affine, atol=1e-5)
    header_path = tmp_path / f"volume{suffix.replace('.img', '.hdr')}"
    assert {header_path, *list_data_files(header_path)} == set(tmp_path.glob("volume*"))


@pytest.mark.parametrize(("image_class", "name"), [(nibabel.AnalyzeImage, "a.hdr"), (nibabel.MGHImage, "a.mgz")])
def test_analyze_and_mgh(image_class, name, tmp_path):
    image_class(VOLUME, np.diag([-1.0, 2, 3, 1])).to_filename(tmp_path / name)
    scan = read_scan([tmp_path / name])
    np.testing.assert_array_equal(scan.pixels[0], VOLUME)
    assert scan.spacing == (1, 2, 3)


def test_metaimage_with_channels_and_in_2d(tmp_path):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(np.stack([VOLUME, -VOLUME], -1)), tmp_path / "volume.mha")
    np.testing.assert_array_equal(read_volume(tmp_path / "volume.mha").pixels, [VOLUME.T, -VOLUME.T])
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(VOLUME[0]), tmp_path / "image.mha")
    scan = read_volume(tmp_path / "image.mha")
    np.testing.assert_array_equal(scan.pixels, VOLUME[:1])
    assert (scan.affine, scan.spacing) == (None, None)
