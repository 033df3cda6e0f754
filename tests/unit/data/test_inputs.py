import numpy as np
import pytest
import tifffile
from PIL import Image

from evseg.data.inputs import find_inputs
from evseg.io.reader import read_scan
from evseg.utils.errors import UserError


def test_only_single_channel_files_are_grouped(tmp_path):
    for index in range(3):
        Image.new("L", (4, 4)).save(tmp_path / f"stained_000{index}.png")
        Image.new("RGB", (4, 4)).save(tmp_path / f"frame_000{index}.png")
    assert [len(case.images) for case in find_inputs(tmp_path)] == [1, 1, 1, 3]


def test_masks_and_outputs_are_excluded_and_slides_are_flagged(tmp_path):
    for name in ("a.bmp", "a_anno.bmp", "b.svs", "images/c.png", "labels/c.png", "maps/d.png", "notes.txt", "e/1.dcm"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    cases = find_inputs(tmp_path, output_dir=tmp_path / "maps")
    assert {case.name: case.is_slide for case in cases} == {"a": False, "b": True, "c": False, "1": False}
    assert [case.name for case in find_inputs(tmp_path / "labels/c.png")] == ["c"]


def test_other_types_and_scenes_are_listed_and_data_files_are_not(tmp_path, log_messages):
    for name in ("a.raw", "b.hdr", "b.img", "c.jpg", "d.czi", "e.nrrd", "e.seg.nrrd", "notes.txt"):
        (tmp_path / name).touch()
    (tmp_path / "a.mhd").write_text("ElementDataFile = a.raw\r\n")
    (tmp_path / "c.vms").write_text("[Virtual Microscope Specimen]\nImageFile=c.jpg\n")
    with tifffile.TiffWriter(tmp_path / "f.ome.btf", ome=True, bigtiff=True) as writer:
        for name in ("well A", "well B", "label"):
            writer.write(np.zeros((8, 8), np.uint8), metadata={"Name": name})
    cases = find_inputs(tmp_path)
    assert [case.images[0].name for case in cases if not case.is_skipped] == [
        "a.mhd",
        "b.hdr",
        "c.vms",
        "e.nrrd",
        "f.ome.btf",
    ]
    assert [case.name for case in cases if case.is_skipped] == ["d.czi", "f.ome scene 2"]
    assert f"Skipped files of another type (2): {tmp_path / 'd.czi'}, {tmp_path / 'notes.txt'}" in log_messages
    assert [case.name for case in find_inputs(tmp_path, image_pattern="*.hdr")] == ["b"]


@pytest.mark.parametrize("suffix", [".jfif", ".qptiff", ".pgm", ".gif", ".jp2"])
def test_further_suffixes_are_found_and_read(suffix, tmp_path):
    Image.new("L", (5, 4), 128).save(tmp_path / f"a{suffix}", "TIFF" if suffix == ".qptiff" else None)
    (case,) = find_inputs(tmp_path)
    np.testing.assert_array_equal(read_scan(case.images).pixels[0], np.full((4, 5), 128))


def test_directory_without_images_is_rejected(tmp_path):
    with pytest.raises(UserError, match="contains no images"):
        find_inputs(tmp_path)


def test_more_than_ten_channel_files_are_one_case(tmp_path):
    for index in range(12):
        (tmp_path / f"scan_{index:04}.nii.gz").touch()
    assert [(case.name, len(case.images)) for case in find_inputs(tmp_path, channels=12)] == [("scan", 12)]
