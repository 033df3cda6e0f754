"""Training, evaluation and calibration on a reviewed output directory of inference."""

import shutil

import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
from annotation_files import create_feature, write_features, write_slicer_segmentation
from dicom_files import write_series
from helpers import (
    generate_blobs,
    get_error_message,
    read_csv_rows,
    read_json,
    read_map,
    read_volume,
    run_step,
    write_image,
)

from evseg.cli import main
from evseg.data import find_labeled_cases, load_split_manifest, split_cases
from evseg.data.cases import read_labeled_case
from evseg.data.folds import assign_folds, hold_out_fold
from evseg.data.manifest import create_manifest
from evseg.data.split import restore_split
from evseg.io.masks import decode_label
from evseg.plan import MaskEncoding

ACCEPTED = ["n0", "n1", "n2"]
CORRECTED = ["n3", "n4", "n5", "n6"]
DECISIONS = dict.fromkeys(ACCEPTED, "accepted") | {
    "n3": "accepted",
    "n4": "rejected",
    "n7": "rejected",
    "n8": "flagged",
}


def write_decisions(maps, decisions, patients=None):
    lines = ["case,decision,note,result_id,decided_at" + ",patient" * bool(patients)]
    for row in read_csv_rows(maps / "cases.csv"):
        name = row["case"]
        cells = [name, decisions.get(name, ""), "a,\nnote", row["result_id"], ""]
        lines.append(",".join(f'"{cell}"' for cell in cells + ([patients.get(name, name)] if patients else [])))
    (maps / "decisions.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")


def get_kinds(maps):
    return {case.name: "model" if case.is_model_labeled else "corrected" for case in find_labeled_cases(maps)}


@pytest.fixture(scope="module")
def predicted_project(grayscale_bundle, tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    rng = np.random.default_rng(5)
    for index in range(10):
        write_image(root / f"new/n{index}.png", generate_blobs(rng, (32, 40))[0])
    run_step(grayscale_bundle, "inference", root / "new", root / "maps")
    return root


@pytest.fixture
def maps(predicted_project, tmp_path):
    """A reviewed copy, with a correction of each 2D kind."""
    maps = shutil.copytree(predicted_project, tmp_path / "project") / "maps"
    write_decisions(maps, DECISIONS)
    write_features(maps / "n3/n3.geojson", create_feature((2, 2, 9, 7), "foreground"), create_feature((20, 20, 25, 25)))
    write_features(maps / "n4/exports/fixed.geojson", create_feature((2, 2, 9, 7)))
    write_slicer_segmentation(maps / "n5/Segmentation.seg.nrrd", np.ones((5, 4, 1)), [("Segment_1", 1, 0)])
    write_image(maps / "n6/n6_seg.png", np.eye(32, 40, dtype=np.uint8) * 255)
    write_image(maps / "n0/screenshot.png", np.zeros((5, 5), np.uint8))
    return maps


def test_labels_are_the_corrections_and_the_accepted_masks(maps):
    assert get_kinds(maps) == dict.fromkeys(ACCEPTED, "model") | dict.fromkeys(CORRECTED, "corrected")
    sizes = {"n3": 60, "n4": 35, "n5": 20, "n6": 32}
    for case in find_labeled_cases(maps):
        assert case.images == (maps.parent / f"new/{case.name}.png",)
        classes, _ = decode_label(read_labeled_case(case)[1], MaskEncoding(), ["background", "foreground"], "label")
        if case.is_model_labeled:
            np.testing.assert_array_equal(classes, read_map(maps, case.name))
        else:
            assert classes.sum() == sizes[case.name]


def test_export_that_was_saved_unchanged_is_no_correction(maps):
    for name in ("n0", "n7"):
        with (maps / name / f"{name}.geojson").open("a") as file:
            file.write("\n")
    kinds = get_kinds(maps)
    assert kinds["n0"] == "model"
    assert "n7" not in kinds


def test_model_labeled_cases_only_train(maps, grayscale_bundle, grayscale_dataset, tmp_path):
    options = ["--start_from", str(grayscale_bundle), "--epochs", "1", "--controller::decisions", "1"]
    assert main(["train", str(maps), "-o", str(tmp_path / "tuned"), *options]) == 0
    manifest = read_json(tmp_path / "tuned/split.json")
    assert manifest["model_labeled"] == ACCEPTED
    assert set(ACCEPTED) <= set(manifest["train"])
    plans = [read_json(root / "configs/inference.json")["plan"] for root in (grayscale_bundle, tmp_path / "tuned")]
    assert plans[0] == plans[1]

    scores = run_step(grayscale_bundle, "evaluate", maps, tmp_path / "scores")
    assert sorted(row["case"] for row in read_csv_rows(scores / "cases.csv")) == CORRECTED
    calibrated = run_step(grayscale_bundle, "calibrate", maps, tmp_path / "calibrated")
    assert {name for name in read_json(calibrated / "split.json")["validation"] if name[0] == "n"} == set(CORRECTED)

    audit = run_step(grayscale_bundle, "audit", maps, tmp_path / "audit")
    assert sorted(row["case"] for row in read_csv_rows(audit / "cases.csv")) == CORRECTED

    arguments = ["train", str(grayscale_dataset), "--reviewed", str(maps.parent), "-o", str(tmp_path / "both")]
    assert main([*arguments, *options]) == 0
    manifest, parent_manifest = map(load_split_manifest, (tmp_path / "both", grayscale_bundle))
    assert manifest["validation"] == parent_manifest["validation"]
    assert set(manifest["train"]) == {*parent_manifest["train"], *ACCEPTED, *CORRECTED}
    assert read_json(tmp_path / "both/configs/train.json")["reviewed"] is None


@pytest.mark.parametrize("seed", range(3))
def test_model_labeled_cases_never_share_a_patient_with_held_out_cases(seed, maps):
    patients = dict(zip(ACCEPTED, CORRECTED, strict=False))
    write_decisions(maps, DECISIONS, patients)
    cases = find_labeled_cases(maps)
    split = split_cases(cases, seed=seed)
    members = [hold_out_fold(split, fold) for fold in assign_folds(split, 2, seed)]
    for item in (split, *members):
        held_out = item.get_cases(("validation", "review", "test"))
        assert not any(case.is_model_labeled for case in held_out)
        assert not {case.patient for case in held_out} & {case.patient for case in item.train}
        assert restore_split(cases, create_manifest(item)).train == item.train
    assert any(case.is_model_labeled for case in split.train)


def test_correction_replaces_the_label_in_the_dataset(maps):
    copies = shutil.copytree(maps.parent / "new", maps.parent / "old")
    shutil.copy(copies / "n9.png", copies / "n5.png")  # another image of the same name
    rows = ["image,label,patient", "new/n0.png,new/n1.png,a", "old/n4.png,new/n1.png,b", "old/n5.png,new/n1.png,c"]
    (maps.parent / "cases.csv").write_text("\n".join(rows))
    cases = {case.name: case for case in find_labeled_cases(maps.parent / "cases.csv", reviewed=maps)}
    assert set(cases) == {*ACCEPTED, *CORRECTED, "n5_reviewed"}
    assert cases["n5"].patient == "c"
    assert (cases["n0"].label.name, cases["n0"].is_model_labeled) == ("n1.png", False)
    assert (cases["n4"].label.name, cases["n4"].patient) == ("fixed.geojson", "b")


def replace_text(path, old, new):
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda maps: replace_text(maps / "decisions.csv", 'note","r', 'note","r0'), "is from another run"),
        (lambda maps: replace_text(maps / "decisions.csv", "flagged", "ok"), "the decision 'ok' is none of"),
        (lambda maps: replace_text(maps / "decisions.csv", '"n0"', '"n9"'), "belongs to case 'n0', not to 'n9'"),
        (lambda maps: shutil.copy(maps / "decisions.csv", maps / "decisions (1).csv"), "has both decisions (1).csv"),
        (lambda maps: write_features(maps / "n4/other.geojson"), "has two corrections"),
        (lambda maps: write_features(maps / "corrections/n0.geojson"), "belongs to no case"),
        (
            lambda maps: replace_text(maps / "n3/n3.geojson", '"annotation"}', '"annotation", "name": "b"}'),
            "segment 'b'",
        ),
    ],
)
def test_ambiguous_review_is_refused(modify, message, maps):
    modify(maps)
    assert message in get_error_message(find_labeled_cases, maps)


def test_changed_image_is_refused(maps):
    path = maps / "n0/n0_source.json"
    replace_text(path, read_json(path)["directories"][1], "/missing")
    assert "n0" in get_kinds(maps)
    shutil.copy(maps.parent / "new/n1.png", maps.parent / "new/n0.png")
    assert "is missing or has changed" in get_error_message(find_labeled_cases, maps)


def test_accepted_label_has_the_mask_and_the_instances_that_the_report_shows(gland_bundle, gland_dataset, tmp_path):
    options = {"separate::threshold": 0.05, "separate::min_core_area": 20}
    maps = run_step(gland_bundle, "inference", gland_dataset / "testA_1.bmp", tmp_path / "maps", **options)
    write_decisions(maps, {"testA_1": "accepted"})
    (case,) = find_labeled_cases(maps)
    classes, instances = decode_label(read_labeled_case(case)[1], MaskEncoding(), ["background", "gland"], "label")
    assert instances.any()
    np.testing.assert_array_equal(instances, read_map(maps, "testA_1", "instances"))
    np.testing.assert_array_equal(classes, read_map(maps, "testA_1") | (instances > 0))

    path = maps / "testA_1/testA_1.geojson"
    features = read_json(path)["features"]
    write_features(path, *features)
    assert get_kinds(maps) == {"testA_1": "model"}
    write_features(path, *features[1:])
    assert get_kinds(maps) == {"testA_1": "corrected"}


def test_corrected_regions_of_a_slide_are_cases(gland_bundle, gland_image, tmp_path):
    description = "Aperio Image Library\n|MPP = 0.62"
    pixels = np.tile(gland_image, (2, 2, 1))
    tifffile.imwrite(tmp_path / "s.svs", pixels, tile=(64, 64), description=description, metadata=None)
    maps = run_step(gland_bundle, "inference", tmp_path / "s.svs", tmp_path / "maps")
    features = read_json(maps / "s/s.geojson")["features"]
    regions = [create_feature(box, "Region*") for box in ((0, 0, 140, 110), (144, 112, 280, 220))]
    write_features(maps / "s/s.geojson", *features, *regions, create_feature((150, 120, 270, 200), "gland"))
    assert get_kinds(maps) == {"s_x0_y0": "model", "s_x144_y112": "corrected"}

    write_features(maps / "s/s.geojson", *features, *regions)
    assert set(get_kinds(maps).values()) == {"model"}
    write_decisions(maps, {"s": "rejected"})
    assert "has no correction" in get_error_message(get_kinds, maps)


@pytest.mark.parametrize("suffix", ["seg", "rtstruct"])
def test_unchanged_dicom_label_of_an_uneven_series_is_no_correction(suffix, volume_bundle, volume_dataset, tmp_path):
    slices = read_volume(volume_dataset / "imagesTr/v0.nii.gz").T.astype(np.uint16)
    heights = np.cumsum([1 + 0.7 * (index > 4) for index in range(len(slices))])
    write_series(tmp_path / "scan", slices, [[0, 0, height] for height in heights], Modality="MR")
    maps = run_step(volume_bundle, "inference", tmp_path / "scan", tmp_path / "maps")
    (path,) = maps.glob(f"*/*_{suffix}.dcm")
    dataset = pydicom.dcmread(path)
    dataset.SOPInstanceUID = "2.25.1"
    dataset.save_as(path.with_name("saved.dcm"))
    assert "has no correction" in get_error_message(get_kinds, maps)


def test_only_model_labels_neither_score_nor_validate(maps, grayscale_bundle, tmp_path):
    for name in CORRECTED:
        shutil.rmtree(maps / name)
    write_decisions(maps, dict.fromkeys([*ACCEPTED, "n7", "n8"], "accepted"))
    assert "every case is model-labelled" in get_error_message(
        run_step, grayscale_bundle, "evaluate", maps, tmp_path / "s"
    )
    assert "--reviewed" in get_error_message(split_cases, find_labeled_cases(maps))


def test_volume_corrected_in_slicer_keeps_the_models_classes(volume_bundle, volume_dataset, tmp_path):
    maps = run_step(volume_bundle, "inference", volume_dataset / "imagesTr/v0.nii.gz", tmp_path / "maps")
    write_decisions(maps, {"v0": "accepted"})
    class_names = ["background", "bright", "dark"]

    def read_classes():
        (case,) = find_labeled_cases(maps)
        return decode_label(read_labeled_case(case)[1], MaskEncoding(), class_names, "label")[0]

    np.testing.assert_array_equal(np.take([0, 3, 7], read_classes()), read_map(maps, "v0"))
    affine = nibabel.load(maps / "v0/v0_seg.nii.gz").affine
    write_slicer_segmentation(
        maps / "v0/v0_seg.seg.nrrd", np.full((2, 2, 2), 7), [("Segment_7", 7, 0)], affine, (1, 2, 3)
    )
    assert np.argwhere(read_classes() == 2)[[0, -1]].tolist() == [[1, 2, 3], [2, 3, 4]]
