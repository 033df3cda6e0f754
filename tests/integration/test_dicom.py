"""Inference on a DICOM series, and the exported DICOM SEG."""

import sys

import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
from dicom_files import create_series_uids, decode_seg, read_valid_seg, write_instance, write_series, write_slide_level
from helpers import get_error_message, read_csv_rows, read_volume, run_step

import evseg

CLASS_VALUES = [0, 3, 7]


@pytest.fixture
def volume(volume_dataset):
    return read_volume(volume_dataset / "imagesTr/v0.nii.gz")


@pytest.fixture
def series_dir(volume, tmp_path):
    """The axial slices of ``volume``, whose file names are not in slice order."""
    directory = tmp_path / "data/scan"
    slices = volume[::-1, ::-1].T.astype(np.uint16)
    positions = [[-17, -19, index] for index in range(len(slices))]
    write_series(directory, slices, positions, Modality="MR", PatientName="Secret^Name", PatientID="ID4711")
    return directory


def test_dicom_seg_references_source_slices(series_dir, volume, volume_bundle, tmp_path):
    maps = run_step(volume_bundle, "inference", series_dir.parent, tmp_path / "maps")
    expected = evseg.load(volume_bundle)(volume, np.eye(4)).seg
    assert expected.any()
    exported = nibabel.as_closest_canonical(nibabel.load(maps / "scan/scan_seg.nii.gz"))
    np.testing.assert_array_equal(exported.get_fdata(), expected)
    np.testing.assert_allclose(exported.affine, np.eye(4), atol=1e-5)

    np.testing.assert_array_equal(evseg.load(volume_bundle)(series_dir).seg, expected.T[::-1, ::-1, ::-1])

    dicom_seg = read_valid_seg(maps / "scan/scan_seg.dcm")
    planes = decode_seg(dicom_seg)
    for dataset in map(pydicom.dcmread, series_dir.iterdir()):
        plane = np.take(CLASS_VALUES, planes.get((dataset.SOPInstanceUID, None), 0))
        np.testing.assert_array_equal(plane, expected[::-1, ::-1, int(dataset.ImagePositionPatient[2])].T)
    read_valid_seg(maps / "scan/scan_review.dcm")
    assert [segment.SegmentLabel for segment in dicom_seg.SegmentSequence] == ["bright", "dark"]
    for name in ("report.html", "cases.csv"):
        text = (maps / name).read_text()
        assert "Secret" not in text
        assert "ID4711" not in text


def test_echoes_are_cases_and_localizers_are_listed(volume, volume_bundle, tmp_path):
    slices = volume.T.astype(np.uint16)
    heights = np.cumsum([1 + (index > 8) / 2 for index in range(len(slices))])
    positions = [[0, 0, height] for height in heights.repeat(2)]
    write_series(tmp_path / "data", slices.repeat(2, 0), positions, EchoNumbers=lambda index: 1 + index % 2)
    write_series(tmp_path / "data", slices[:1], prefix="scout", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    maps = run_step(volume_bundle, "inference", tmp_path / "data", tmp_path / "maps")
    rows = {row["case"]: row for row in read_csv_rows(maps / "cases.csv")}
    assert rows.pop("scout0")["status"] == "skipped"
    assert sorted(rows) == ["data_1", "data_2"]
    assert all("resampled to" in row["note"] for row in rows.values())


def test_2d_dicom_and_dicom_slide_give_the_mask_of_the_plain_image(gland_bundle, gland_image, tmp_path):
    pixels = np.tile(gland_image, (2, 1, 1))[:128, :128]
    uids = create_series_uids()
    write_instance(tmp_path / "data/frame.dcm", pixels, "RGB", Modality="US")
    write_slide_level(tmp_path / "data/slide/a.dcm", pixels[::4, ::4], uids, 0.00248)
    write_slide_level(tmp_path / "data/slide/b.dcm", pixels, uids, 0.00062)
    write_slide_level(tmp_path / "data/slide/c.dcm", pixels[:64, :64], uids, 0.01, "LABEL")
    model = evseg.load(gland_bundle)
    expected = model(pixels).seg
    assert expected.any()

    maps = run_step(gland_bundle, "inference", tmp_path / "data", tmp_path / "maps")
    assert sorted(row["case"] for row in read_csv_rows(maps / "cases.csv")) == ["frame", "slide"]
    (plane,) = decode_seg(read_valid_seg(maps / "frame/frame_seg.dcm")).values()
    np.testing.assert_array_equal(plane, expected)
    assert (tifffile.imread(maps / "slide/slide_seg.ome.tif") == expected).mean() > 0.99
    assert (model(tmp_path / "data/slide").seg == expected).mean() > 0.99


def test_series_with_missing_slice_is_rejected(series_dir, volume_bundle, tmp_path):
    (series_dir / "IM21").unlink()
    assert str(series_dir) in get_error_message(run_step, volume_bundle, "inference", series_dir, tmp_path / "maps")
    assert [(row["case"], row["status"]) for row in read_csv_rows(tmp_path / "maps/cases.csv")] == [("scan", "failed")]


def test_missing_extra_error_has_install_command(series_dir, volume_bundle, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    message = get_error_message(run_step, volume_bundle, "inference", series_dir, tmp_path / "maps")
    assert "pip install pydicom highdicom" in message
