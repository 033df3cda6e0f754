import sys

import numpy as np
import pydicom
import pytest
from dicom_files import (
    ENCODERS,
    SAGITTAL,
    create_item,
    create_series_uids,
    get_positions,
    get_tilted_orientation,
    write_enhanced,
    write_instance,
    write_series,
)
from nibabel.affines import apply_affine
from pydicom import uid

from evseg.io.dicom_series import find_dicom_inputs
from evseg.io.geometry import to_canonical
from evseg.io.reader import read_scan
from evseg.io.scan import resolve_undeclared_axis
from evseg.utils.errors import UserError

SLICES = np.arange(5 * 4 * 6, dtype=np.int16).reshape(5, 4, 6)
"""In ascending z. A scan's slice axis descends."""


def get_slice_positions(scan):
    """Return the LPS position of each slice's first pixel, in ascending z."""
    return (apply_affine(scan.affine, [(index, 0, 0) for index in range(scan.shape[0])]) * (-1, -1, 1))[::-1]


def list_inputs(directory, **options):
    inputs = find_dicom_inputs(sorted(path for path in directory.rglob("*") if path.is_file()), **options)
    return {item.name_path.stem: item for item in inputs}


def test_series_is_read_from_files_or_directory(tmp_path):
    for paths in (write_series(tmp_path, SLICES, PixelSpacing=[0.5, 0.7]), [tmp_path]):
        scan = read_scan(paths)
        np.testing.assert_array_equal(to_canonical(scan.pixels, scan)[0], SLICES.T[::-1, ::-1])
        np.testing.assert_allclose(apply_affine(scan.affine, (4, 1, 1)), (2 - 0.7, 3 - 0.5, 0), atol=1e-9)
        assert scan.spacing == pytest.approx((1, 0.5, 0.7))


@pytest.mark.parametrize("is_enhanced", [False, True])
@pytest.mark.parametrize("degrees", [0.5, 2.5, -18.5, 30])
def test_tilted_slices_lie_at_their_positions(degrees, is_enhanced, tmp_path):
    positions = get_positions(range(0, 200, 40))
    orientation = get_tilted_orientation(degrees)
    if is_enhanced:
        order = [3, 0, 4, 1, 2]
        write_enhanced(tmp_path / "a", SLICES[order], [positions[index] for index in order], orientation)
    else:
        write_series(tmp_path, SLICES, positions, ImageOrientationPatient=orientation)
    scan = read_scan([tmp_path])
    np.testing.assert_array_equal(scan.pixels[0], SLICES[::-1])
    np.testing.assert_allclose(get_slice_positions(scan), positions, atol=1e-6)
    np.testing.assert_allclose(scan.affine[:3, 1] * (-1, -1, 1), orientation[3:], atol=1e-6)
    assert np.prod(scan.spacing) == pytest.approx(abs(np.linalg.det(scan.affine)))


def test_rounded_positions_and_orientations_form_a_regular_volume(tmp_path):
    positions = np.round(np.outer(range(40), (0.03, 0.11, 0.625)) + 0.04, 1)
    slices = np.tile(SLICES, (8, 1, 1))
    write_series(tmp_path, slices, positions, ImageOrientationPatient=lambda index: [1, 1e-8 * (index % 2), 0, 0, 1, 0])
    scan = read_scan([tmp_path])
    np.testing.assert_array_equal(scan.pixels[0], slices[::-1])
    assert np.linalg.norm(get_slice_positions(scan) - positions, axis=1).max() < 0.1
    assert scan.note is None


@pytest.mark.parametrize("heights", [[0, 2, 3, 4, 10], [0, 2, 4, 8, 12], [0, 4.22, 5.36, 12.74, 20.12]])
def test_uneven_spacing_is_resampled_with_a_note(heights, tmp_path):
    ramp = (100 * np.reshape(heights, (-1, 1, 1)) + SLICES[0]).round().astype(np.int16)
    write_series(tmp_path, ramp, get_positions(heights), ImageOrientationPatient=get_tilted_orientation(20))
    scan = read_scan([tmp_path])
    slice_heights = get_slice_positions(scan)[:, 2]
    np.testing.assert_allclose(slice_heights[[0, -1]], (heights[0], heights[-1]), atol=1e-6)
    np.testing.assert_allclose(scan.pixels[0, ::-1, 0, 0], 100 * slice_heights, atol=0.01)
    assert "resampled" in scan.note


@pytest.mark.parametrize("attributes", [{}, {"InstanceNumber": None}])
def test_missing_slice_is_rejected(attributes, tmp_path):
    write_series(tmp_path, SLICES, **attributes)[2].unlink()
    with pytest.raises(UserError, match="missing between IM21 and IM7"):
        read_scan([tmp_path])


@pytest.mark.parametrize(
    ("positions", "message"),
    [(get_positions([0, 1, 2, 2, 3]), "not repeated"), ([[9 * (z == 2), 0, z] for z in range(5)], "shifted")],
)
def test_slices_that_form_no_volume_are_rejected(positions, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_scan(write_series(tmp_path, SLICES, positions))


@pytest.mark.parametrize("byte_count", [100, 400, -10])
def test_truncated_slice_is_named(byte_count, tmp_path):
    path = write_series(tmp_path, SLICES)[-1]
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(UserError, match=f"{path.name}: cannot be read"):
        read_scan(sorted(tmp_path.iterdir()))


@pytest.mark.parametrize(
    "syntax", [*ENCODERS, uid.RLELossless, uid.DeflatedExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
)
def test_compressed_series_equals_the_plain_one(syntax, tmp_path):
    is_lossy = syntax == uid.JPEGExtended12Bit
    slices = np.tile(20 * SLICES, (1, 8, 8))
    is_signed = syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.RLELossless)
    slices = slices - 1000 if is_signed else slices.astype(np.uint16)
    scan = read_scan(write_series(tmp_path, slices, syntax=syntax, BitsStored=12 if is_lossy else 16))
    np.testing.assert_allclose(scan.pixels[0], slices[::-1], atol=2 * is_lossy)


def test_file_without_preamble_is_read(tmp_path):
    dataset = pydicom.dcmread(write_instance(tmp_path / "a.dcm", SLICES[0]))
    pydicom.Dataset(dataset).save_as(tmp_path / "b.dcm", implicit_vr=True)
    np.testing.assert_array_equal(read_scan([tmp_path / "b.dcm"]).pixels, SLICES[:1])


def test_real_world_value_mapping_does_not_replace_hounsfield_units(tmp_path):
    mapping = create_item(RealWorldValueSlope=0.001, RealWorldValueIntercept=5.0)
    attributes = {"RescaleSlope": lambda index: index + 1, "RescaleIntercept": -1024}
    scan = read_scan(write_series(tmp_path, SLICES, RealWorldValueMappingSequence=[mapping], **attributes))
    np.testing.assert_array_equal(scan.pixels[0, ::-1], SLICES * np.arange(1, 6)[:, None, None] - 1024)


@pytest.mark.parametrize("layout", ["echoes", "time points", "enhanced"])
def test_repeated_positions_are_cases_or_channels(layout, tmp_path):
    volumes = np.array([SLICES, SLICES + 500])
    frames = volumes.swapaxes(0, 1).reshape(-1, 4, 6)
    positions = get_positions(np.arange(10) // 2)
    if layout == "enhanced":
        write_enhanced(tmp_path / "mr/mr.dcm", frames, np.array(positions).tolist(), echo_times=[5.0, 10.0] * 5)
    else:
        echo_number = (lambda index: 1 + index % 2) if layout == "echoes" else None
        write_series(tmp_path / "mr", frames, positions, Modality="MR", EchoNumbers=echo_number)
    inputs = list_inputs(tmp_path, channels=1)
    assert list(inputs) == ["mr_1", "mr_2"]
    for item, expected in zip(inputs.values(), volumes, strict=True):
        np.testing.assert_array_equal(read_scan(item.paths, item.volume_index).pixels, expected[None, ::-1])
    (item,) = list_inputs(tmp_path, channels=2).values()
    np.testing.assert_array_equal(read_scan(item.paths, item.volume_index).pixels, volumes[:, ::-1])


def test_hospital_export_yields_only_its_volumes(tmp_path):
    directory = tmp_path / "study"
    uids = create_series_uids()
    paths = write_series(directory, SLICES, prefix="A", **uids)
    (directory / "copy").write_bytes(paths[0].read_bytes())
    write_series(directory, SLICES[:1], prefix="B", ImageOrientationPatient=SAGITTAL, **uids)
    write_series(directory, SLICES[:1], prefix="C", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_series(directory, SLICES[:1], prefix="D", Modality="MR", SeriesDescription="AAHead_Scout")
    write_instance(directory / "dose", SLICES[0], SOPClassUID=uid.SecondaryCaptureImageStorage)
    write_series(directory, SLICES, prefix="E", Modality="SEG")
    index_file = create_item(FileSetID="")
    index_file.file_meta = pydicom.FileMetaDataset(
        create_item(MediaStorageSOPClassUID=uid.MediaStorageDirectoryStorage, MediaStorageSOPInstanceUID="1.2")
    )
    index_file.save_as(directory / "DIRFILE", implicit_vr=True, enforce_file_format=True)

    inputs = list_inputs(tmp_path)
    assert [name for name, item in inputs.items() if item.skip_reason] == ["B0", "C0", "D0", "dose"]
    assert [name for name, item in inputs.items() if not item.skip_reason] == ["study"]
    assert set(inputs["study"].paths) == set(paths)
    np.testing.assert_array_equal(read_scan([directory]).pixels[0], SLICES[::-1])


def test_series_in_one_directory_are_numbered(tmp_path):
    first = write_series(tmp_path / "scan", SLICES, prefix="A")
    second = write_series(tmp_path / "scan", SLICES, prefix="B")
    inputs = list_inputs(tmp_path)
    assert {name: set(item.paths) for name, item in inputs.items()} == {"scan_1": set(first), "scan_2": set(second)}
    with pytest.raises(UserError, match="contains 2 DICOM images"):
        read_scan([tmp_path / "scan"])


def test_series_spans_directories_unless_it_is_a_copy(tmp_path):
    uids = create_series_uids()
    write_series(tmp_path / "split/a", SLICES[:3], **uids)
    write_series(tmp_path / "split/b", SLICES[3:], get_positions([3, 4]), InstanceNumber=lambda i: i + 4, **uids)
    assert {name: len(item.paths) for name, item in list_inputs(tmp_path / "split").items()} == {"split": 5}
    for name in "ab":
        write_series(tmp_path / "copies" / name, SLICES, **uids)
    assert list(list_inputs(tmp_path / "copies")) == ["a", "b"]


def test_slices_are_2d_images_for_a_2d_model(tmp_path):
    write_series(tmp_path, SLICES, PixelSpacing=[0.5, 0.7])
    scan = resolve_undeclared_axis(read_scan(list_inputs(tmp_path, spatial_dims=2)["IM7"].paths), 2)
    np.testing.assert_array_equal(scan.pixels, SLICES[1:2])
    assert (scan.affine, scan.spacing) == (None, (0.5, 0.7))


def test_radiograph_is_bright_where_it_is_displayed_bright(tmp_path):
    pixels = SLICES[0].astype(np.uint16)
    attributes = {"Modality": "DX", "BitsStored": 12, "ImagerPixelSpacing": [0.1, 0.2]}
    scan = read_scan([write_instance(tmp_path / "a.dcm", 4095 - pixels, "MONOCHROME1", **attributes)])
    np.testing.assert_array_equal(scan.pixels, pixels[None], strict=True)
    assert (scan.affine, scan.spacing) == (None, (0.1, 0.2))


@pytest.mark.parametrize("photometric", ["RGB", "YBR_FULL", "PALETTE COLOR"])
def test_ultrasound_is_rgb_with_the_spacing_of_its_region(photometric, tmp_path):
    palette = np.random.default_rng(0).integers(0, 256, (256, 3), np.uint8)
    indices = SLICES[0].astype(np.uint8)
    units = {"PhysicalUnitsXDirection": 3, "PhysicalUnitsYDirection": 3}
    attributes = {"SequenceOfUltrasoundRegions": [create_item(PhysicalDeltaX=0.02, PhysicalDeltaY=0.03, **units)]}
    pixels = palette[indices]
    if photometric == "YBR_FULL":
        pixels = pydicom.pixels.convert_color_space(pixels, "RGB", photometric)
    if photometric == "PALETTE COLOR":
        pixels = indices
        for name, values in zip(("Red", "Green", "Blue"), palette.T, strict=True):
            attributes[f"{name}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
            attributes[f"{name}PaletteColorLookupTableData"] = (values.astype("<u2") * 257).tobytes()
    scan = read_scan([write_instance(tmp_path / "a.dcm", pixels, photometric, Modality="US", **attributes)])
    np.testing.assert_allclose(np.moveaxis(scan.pixels, 0, -1), palette[indices].astype(int), atol=1)
    assert scan.spacing == pytest.approx((0.3, 0.2))


@pytest.mark.parametrize(
    ("pixels", "attributes", "message"),
    [(SLICES, {}, "5 frames without ImagePositionPatient"), (SLICES[0], {"ImageType": ["M", "MOSAIC"]}, "mosaic")],
)
def test_cine_loop_and_mosaic_are_rejected(pixels, attributes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_scan([write_instance(tmp_path / "a.dcm", pixels, **attributes)])


def test_missing_extra_reports_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(UserError, match="pip install pydicom highdicom"):
        read_scan([tmp_path / "IM0"])
