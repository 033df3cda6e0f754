import shlex

import numpy as np
import pytest
import SimpleITK
from PIL import Image

from evseg.cli import parse_extra_options
from evseg.data import CachedCaseDataset
from evseg.data.layouts import find_labeled_cases
from evseg.data.manifest import hash_labels
from evseg.data.split import Split
from evseg.transforms import Preprocessd
from evseg.utils.errors import UserError
from evseg.utils.files import read_json
from evseg.utils.labels import IGNORE_INDEX
from evseg.utils.resources import SHIPPED_MODEL

IMAGE = np.random.default_rng(0).integers(0, 256, (8, 8), np.uint8)
MASK = np.tril(np.full((8, 8), 255, np.uint8))
LAYOUTS = {
    "labelcol": ("{split} Folder/img/{number:04}.png", "{split} Folder/labelcol/{number:04}.png"),
    "ground_truth": ("{split}/Original/{number}_A.png", "{split}/Ground Truth/{number}_A.png"),
    "drive": (
        "{split}/images/{number:02}_{split}.tif",
        "{split}/1st_manual/{number:02}_manual1.gif",
        "{split}/mask/{number:02}_{split}_mask.gif",
    ),
    "different_endings": (
        "images/{number:02}_test.tif",
        "labels/{number:02}_manual1.gif",
        "fov/{number:02}_test_mask.gif",
    ),
    "slicer": ("{split}_{number}.nrrd", "{split}_{number}-label.nrrd"),
    "case_directories": ("case_{number}/imaging.mha", "case_{number}/segmentation.mha"),
    "one_directory": ("Image_{number}L.jpg", "Image_{number}L_1stHO.png"),
    "prefixes": ("volume-{number}.nii.gz", "segmentation-{number}.nii.gz"),
    "split_below": ("raw/{split}/{number}.png", "drawn/{split}/{number}.png"),
    "two_raters": ("images/{number}.png", "labels1/{number}.png", "masks/{number}.png", "labels2/{number}.png"),
}


def write_array(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".nrrd", ".mha", ".mhd", ".gz"):
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(array[None]), path)
    else:
        Image.fromarray(array).save(path)


def write_layout(root, templates, case_count=8):
    """Return the paths of each case: its image, then its masks."""
    cases = []
    for number in range(1, case_count + 1):
        paths = [root / text.format(split="test" if number > 5 else "training", number=number) for text in templates]
        for path in paths:
            write_array(path, IMAGE if path == paths[0] else MASK)
        cases.append(tuple(paths))
    return cases


@pytest.mark.parametrize("layout", LAYOUTS)
def test_proposed_patterns_pair_every_case(layout, tmp_path):
    expected = write_layout(tmp_path, LAYOUTS[layout])
    with pytest.raises(UserError) as error_info:
        find_labeled_cases(tmp_path)
    lines = error_info.value.problems
    assert len(lines) <= 6
    proposal = next(line for line in lines if "use: " in line).partition("use: ")[2]
    roi_proposal = lines[-1].partition("add: ")[2]
    cases = find_labeled_cases(tmp_path, **parse_extra_options(shlex.split(f"{proposal} {roi_proposal}")))
    assert not any(case.problem for case in cases)
    assert {(*case.images, case.label, case.roi) for case in cases} == {(*paths, None)[:3] for paths in expected}
    assert sum(case.split == "test" for case in cases) == (
        3 if "{split}" in LAYOUTS[layout][0].rpartition("/")[0] else 0
    )


@pytest.mark.parametrize(
    ("image_pattern", "label_pattern"),
    [("a/x", "a/y/"), ("a/x/*.*", "./a/y/*.PNG"), ("**/x/*", "**/y/*"), ("a\\x\\*", "{root}/a/y/*")],
)
def test_pattern_spellings(image_pattern, label_pattern, tmp_path):
    expected = write_layout(tmp_path, ["a/x/{number}.bmp", "a/y/{number}.png"])
    cases = find_labeled_cases(tmp_path, image_pattern=image_pattern, label_pattern=label_pattern.format(root=tmp_path))
    assert [(*case.images, case.label) for case in cases] == expected


def test_invalid_patterns_are_rejected(tmp_path):
    write_layout(tmp_path, ["x/{number}_a.png", "y/{number}.png", "x/{number}_b.png"])
    with pytest.raises(UserError, match=r"label_pattern='z/\*' matches no file.*x/1_a\.png"):
        find_labeled_cases(tmp_path, image_pattern="x/*", label_pattern="z/*")
    with pytest.raises(UserError, match="require both"):
        find_labeled_cases(tmp_path, image_pattern="x/*")
    assert "matches two images" in find_labeled_cases(tmp_path, image_pattern="x/*_*", label_pattern="y/*")[0].problem


def test_unpaired_and_unread_files_are_named(tmp_path, log_messages):
    paths = write_layout(tmp_path, ["images/{number}.ome.tif", "labels/{number}.png"])
    paths[0][1].unlink()
    (tmp_path / "images/9.czi").touch()
    assert "--skip_unpaired" in find_labeled_cases(tmp_path)[0].problem
    cases = find_labeled_cases(tmp_path, skip_unpaired=True)
    assert [(*case.images, case.label) for case in cases] == paths[1:]
    assert f"Skipped unpaired files (1): {paths[0][0]}" in log_messages
    assert f"Skipped files of another type (1): {tmp_path / 'images/9.czi'}" in log_messages


@pytest.mark.parametrize("suffix", ["png", "gif", "jpg"])
def test_pixels_outside_the_roi_are_ignored(suffix, tmp_path):
    write_layout(tmp_path, ["images/{number}.png", "labels/{number}.png"], case_count=1)
    is_inside = np.tri(8, k=3, dtype=bool)
    write_array(tmp_path / f"fov.{suffix}", is_inside * np.uint8(255))
    (tmp_path / "cases.csv").write_text(f"image,label,roi_mask\nimages/1.png,labels/1.png,fov.{suffix}")
    cases = find_labeled_cases(tmp_path)
    plan = read_json(SHIPPED_MODEL / "configs/inference.json")["plan"]
    dataset = CachedCaseDataset(split=Split(train=cases), preprocessing=Preprocessd("image", plan), plan=plan)
    np.testing.assert_array_equal(dataset["1"].targets[0], np.where(is_inside, MASK > 0, IGNORE_INDEX))


def test_label_digest_covers_detached_data_files(tmp_path):
    write_layout(tmp_path, ["images/{number}.mhd", "labels/{number}.mhd"], case_count=1)
    digest = hash_labels(find_labeled_cases(tmp_path))
    write_array(tmp_path / "labels/1.mhd", ~MASK)
    assert hash_labels(find_labeled_cases(tmp_path)) != digest
