import gzip
from itertools import product

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK
import tifffile
from dicom_files import get_positions, get_tilted_orientation, write_series
from nibabel.affines import apply_affine, from_matvec
from PIL import Image

from evseg.export.rasters import write_maps
from evseg.io.reader import read_scan
from evseg.io.scan import Scan


@pytest.mark.parametrize("shape", [(20, 30), (17, 19), (1, 1)])
def test_2d_maps_round_trip(shape, create_result, tmp_path):
    uncertainty = np.random.default_rng(0).random(shape, np.float32)
    seg = np.where(uncertainty > 0.5, 300, 0).astype(np.uint16)
    instances = (seg > 0).astype(np.int32)
    write_maps(create_result(seg, uncertainty=uncertainty, review=uncertainty > 0.2, instances=instances), tmp_path)

    for name, expected, dtype in (
        ("seg", seg, np.uint16),
        ("review", uncertainty > 0.2, np.uint8),
        ("instances", instances, np.uint16),
    ):
        with Image.open(tmp_path / f"x_{name}.png") as image:
            np.testing.assert_array_equal(np.array(image), expected.astype(dtype), strict=True)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "x_uncertainty.tif"), uncertainty, strict=True)
    assert (tifffile.imread(tmp_path / "x_confidence.tif") == 0.75).all()


def test_instance_ids_above_16_bits_are_written_as_tiff(create_result, tmp_path):
    write_maps(create_result(np.ones((2, 2), np.uint8), instances=np.full((2, 2), 70000, np.int32)), tmp_path)
    assert (tifffile.imread(tmp_path / "x_instances.tif") == 70000).all()


def test_nifti_keeps_geometry_and_drops_header_text(create_result, tmp_path):
    affine = np.array([[0, -0.7, 0, 5], [0.7, 0, 0, -3], [0, 0, 2.5, 1], [0, 0, 0, 1]])
    seg = np.random.default_rng(0).integers(0, 2, (4, 5, 6), np.uint8)
    header = nibabel.Nifti1Image(seg, affine).header
    header.set_xyzt_units("micron")
    header["descrip"] = b"Secret"
    write_maps(create_result(seg, scan=Scan(seg[None], affine, header=header)), tmp_path)

    image = nibabel.load(tmp_path / "x_seg.nii.gz")
    np.testing.assert_array_equal(image.get_fdata(), seg)
    np.testing.assert_allclose(image.affine, affine, atol=1e-6)
    assert image.header.get_xyzt_units()[0] == "micron"
    assert b"Secret" not in gzip.decompress((tmp_path / "x_seg.nii.gz").read_bytes())


def export_seg(paths, create_result, directory):
    scan = read_scan(paths)
    write_maps(create_result(np.zeros(scan.shape, np.uint8), scan=scan), directory)
    return directory / "x_seg.nii.gz"


def get_itk_corners(image):
    corner_indices = product(*((0, size - 1) for size in image.GetSize()))
    return np.array([image.TransformIndexToPhysicalPoint(index) for index in corner_indices])


@pytest.mark.parametrize(
    ("name", "qform_code", "sform_code"),
    [("a.nii", 0, 0), ("a.nii", 1, 0), ("a.nii", 0, 2), ("a.nii", 1, 1), ("a.nii", 1, 2), ("a.hdr", None, None)],
)
def test_map_overlaps_nifti_in_itk_and_nibabel(name, qform_code, sform_code, create_result, tmp_path):
    image = (nibabel.AnalyzeImage if qform_code is None else nibabel.Nifti1Image)(np.zeros((4, 5, 6), np.uint8), None)
    image.header.set_zooms((0.5, 2, 3))
    if qform_code is not None:
        image.header.set_qform(from_matvec(np.diag([0.5, 2, -3]), (1, 2, 3)), qform_code)
        image.header.set_sform(from_matvec(np.diag([-0.5, 2, 3]), (9, 8, 7)), sform_code)
    image.to_filename(tmp_path / name)
    paths = (tmp_path / name, export_seg([tmp_path / name], create_result, tmp_path))
    np.testing.assert_allclose(*(nibabel.load(path).affine for path in paths), atol=1e-5)
    np.testing.assert_allclose(*(get_itk_corners(SimpleITK.ReadImage(path)) for path in paths), atol=1e-5)


@pytest.mark.parametrize("space", ["scanner-xyz", "3D-right-handed", "3D-left-handed", "RAS", "LAS", "LPS", None])
def test_map_overlaps_nrrd_in_itk(space, create_result, tmp_path):
    header = {"space": space, "space directions": [[0, 0.5, 0], [-2, 0, 0], [0, 0, 3]], "space origin": [1, 2, 3]}
    header = header if space else {"spacings": [0.5, 2, 3], "axis mins": [5, 6, 7]}
    nrrd.write(str(tmp_path / "a.nrrd"), np.zeros((4, 5, 6), np.uint8), header)
    paths = (tmp_path / "a.nrrd", export_seg([tmp_path / "a.nrrd"], create_result, tmp_path))
    np.testing.assert_allclose(*(get_itk_corners(SimpleITK.ReadImage(path)) for path in paths), atol=1e-5)


@pytest.mark.parametrize("degrees", [0, 2.5, -20])
def test_map_of_tilted_series_is_exact_in_nibabel_and_overlaps_it_in_itk(degrees, create_result, tmp_path):
    positions = get_positions(range(0, 160, 40))
    orientation = get_tilted_orientation(degrees)
    paths = write_series(tmp_path, np.zeros((4, 5, 6), np.int16), positions, ImageOrientationPatient=orientation)
    map_path = export_seg(paths, create_result, tmp_path)
    slice_origins = apply_affine(nibabel.load(map_path).affine, [(index, 0, 0) for index in range(4)])
    np.testing.assert_allclose(slice_origins[::-1] * (-1, -1, 1), positions, atol=1e-4)
    images = (SimpleITK.ReadImage(map_path), SimpleITK.ReadImage([str(path) for path in paths]))
    np.testing.assert_allclose(*(get_itk_corners(SimpleITK.DICOMOrient(image)) for image in images), atol=1e-3)
