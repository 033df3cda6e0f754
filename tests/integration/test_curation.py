"""``select`` and ``audit``. test_cross_validation.py has the out-of-fold audit."""

import shutil
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import (
    FORMAT1_DIRECTORY,
    TINY_CLASSIFICATION_OPTIONS,
    build_bundle_command,
    get_error_message,
    read_csv_rows,
    read_image,
    read_json,
    read_volume,
    run_command,
    run_step,
    write_image,
    write_volume,
)
from report_page import capture_pixels, get_case_names, open_report

from evseg.cli import main
from evseg.curation import selection

GLAND_SITE = FORMAT1_DIRECTORY / "data/glands_site"


def run_evseg(command, data, bundle, output_dir, *options):
    assert main([command, str(data), "-m", str(bundle), "-o", str(output_dir), *options]) == 0
    return read_csv_rows(output_dir / "cases.csv")


def test_select_omits_labeled_images_and_duplicates(grayscale_bundle, grayscale_dataset, tmp_path):
    pool = shutil.copytree(grayscale_dataset / "images", tmp_path / "pool")
    image = read_image(pool / "c0.png")
    write_image(pool / "copy_of_labeled.jpg", image, quality=95)
    for name, new_image in (("a", image[::-1]), ("b", image[:, ::-1])):
        write_image(pool / f"{name}.png", new_image)
        write_image(pool / f"{name}_copy.jpg", new_image, quality=95)
    rows = read_csv_rows(run_step(grayscale_bundle, "select", pool, tmp_path / "selection") / "cases.csv")
    assert sorted(row["case"][0] for row in rows) == ["a", "b"]
    assert float(rows[0]["gain"]) >= float(rows[1]["gain"]) > 0
    assert run_evseg("select", pool, grayscale_bundle, tmp_path / "selection", "--count", "1") == rows[:1]
    message = get_error_message(run_step, grayscale_bundle, "select", grayscale_dataset, tmp_path / "none")
    assert "every image is in the model's dataset" in message


def test_embedding_does_not_depend_on_the_index_in_the_pool(grayscale_bundle, grayscale_dataset, tmp_path, monkeypatch):
    image = np.tile(read_image(grayscale_dataset / "images/c0.png"), (4, 4))
    for name in "ab":
        write_image(tmp_path / f"pool/{name}.png", image)
    iterate_selection = Mock(wraps=selection.iterate_selection)
    monkeypatch.setattr(selection, "iterate_selection", iterate_selection)
    run_step(grayscale_bundle, "select", tmp_path / "pool", tmp_path / "selection")
    np.testing.assert_allclose(*iterate_selection.call_args.args[0], atol=1e-5)


def test_select_reports_an_unreadable_image_after_writing(grayscale_bundle, grayscale_dataset, tmp_path):
    write_image(tmp_path / "pool/new.png", read_image(grayscale_dataset / "images/c0.png")[::-1])
    (tmp_path / "pool/broken.png").write_bytes(b"text")
    assert "broken.png" in get_error_message(run_step, grayscale_bundle, "select", tmp_path / "pool", tmp_path / "out")
    assert [row["case"] for row in read_csv_rows(tmp_path / "out/cases.csv")] == ["new"]


def test_format1_bundle_selects_with_its_own_settings(copy_format1_bundle, tmp_path):
    bundle = copy_format1_bundle("glands")
    errors = []
    for options in ((), ("--flips", "false")):
        expected = run_evseg("predict", GLAND_SITE, bundle, tmp_path / "maps", *options)
        rows = run_evseg("select", GLAND_SITE, bundle, tmp_path / "selection", *options)
        errors.append({row["case"]: float(row["expected_error"]) for row in rows})
        expected_errors = {row["case"]: 1 - float(row["predicted_dice"]) for row in expected}
        assert errors[-1] == pytest.approx(expected_errors, abs=1e-5)
    assert errors[0] != errors[1]


def test_monai_command_line_audits_a_format1_bundle(copy_format1_bundle, tmp_path):
    bundle = copy_format1_bundle("glands")
    options = {"bundle_root": bundle, "dataset_dir": GLAND_SITE, "output_dir": tmp_path / "monai", "flips": False}
    process = run_command(build_bundle_command("segmentation", "audit", **options))
    assert process.returncode == 0, process.stderr
    expected = run_evseg("audit", GLAND_SITE, bundle, tmp_path / "evseg", "--flips", "false")
    assert read_csv_rows(tmp_path / "monai/cases.csv") == expected


def test_audit_refuses_training_cases_without_folds(grayscale_bundle, grayscale_dataset, tmp_path):
    assert "--folds" in get_error_message(run_step, grayscale_bundle, "audit", grayscale_dataset, tmp_path / "audit")
    assert not (tmp_path / "audit").exists()
    rows = run_evseg("audit", grayscale_dataset, grayscale_bundle, tmp_path / "audit", "--skip_trained")
    manifest = read_json(grayscale_bundle / "split.json")
    assert {row["case"] for row in rows} == {*manifest["validation"], *manifest["review"], *manifest["test"]}


def test_audit_does_not_replace_predictions(copy_format1_bundle, tmp_path, capsys):
    bundle = copy_format1_bundle("glands")
    expected = run_evseg("predict", GLAND_SITE / "site_0.bmp", bundle, tmp_path / "maps")
    for command in ("audit", "select"):
        assert main([command, str(GLAND_SITE), "-m", str(bundle), "-o", str(tmp_path / "maps")]) == 1
        assert "is an output of predict" in capsys.readouterr().err
    assert read_csv_rows(tmp_path / "maps/cases.csv") == expected


def test_audit_ranks_damaged_volume_first_and_shows_its_mask(volume_bundle, volume_dataset, tmp_path, page):
    site = tmp_path / "site"
    affine = np.eye(4)[:, [1, 0, 2, 3]] * [-1, 1, 1, 1]
    for index in range(4):
        image, label = (read_volume(volume_dataset / f"{kind}Tr/v{index}.nii.gz") for kind in ("images", "labels"))
        write_volume(site / f"images/v{index}.nii.gz", image[1:], affine)
        write_volume(site / f"labels/v{index}.nii.gz", np.roll(label[1:], 4 * (index == 2), 1), affine)
    rows = run_evseg("audit", site, volume_bundle, tmp_path / "audit")
    assert rows[0]["case"] == "v2"
    assert rows[0]["finding"].startswith("misplaced (")
    scores = run_evseg("evaluate", site, volume_bundle, tmp_path / "scores")
    expected_dice = {row["case"]: float(row["dice"]) for row in scores}
    assert {row["case"]: float(row["dice"]) for row in rows} == pytest.approx(expected_dice, abs=1e-5)
    assert len(run_evseg("select", site, volume_bundle, tmp_path / "selection", "--count", "3")) == 3

    open_report(page, tmp_path / "audit")
    assert get_case_names(page) == [row["case"] for row in rows]
    assert "Suspected error: misplaced" in page.inner_text("#guarantee")
    for layer in ("label", "outline", "review"):
        pixels = capture_pixels(page)
        page.uncheck(f"[data-control={layer}] [type=checkbox]")
        assert (capture_pixels(page) != pixels).any(), layer


def test_classifier_selects_new_images_and_finds_a_wrong_label(tmp_path):
    rng = np.random.default_rng(0)
    for directory, count in (("data", 60), ("site", 8)):
        for index in range(count):
            image = rng.integers(0, 60, (12, 12), np.uint8) + np.uint8(150 * (index % 2))
            is_bright = index % 2 != ((directory, index) == ("site", 3))
            write_image(tmp_path / f"{directory}/{'bright' if is_bright else 'dark'}/{directory}{index}.png", image)
    options = TINY_CLASSIFICATION_OPTIONS | {"epochs": 10, "image_size": 8}
    bundle = run_step("classification", "train", tmp_path / "data", tmp_path / "model", **options)
    first, second, *_ = run_evseg("audit", tmp_path / "site", bundle, tmp_path / "audit")
    assert (first["case"], first["label"], first["prediction"]) == ("site3", "dark", "bright")
    assert float(first["suspicion"]) > 0.5 > float(second["suspicion"])
    assert "no --folds" in get_error_message(run_step, bundle, "audit", tmp_path / "data", tmp_path / "refused")

    shutil.copytree(tmp_path / "data", tmp_path / "site/labeled")
    (bundle / "configs/select.json").unlink()
    rows = run_evseg("select", tmp_path / "site", bundle, tmp_path / "selection")
    assert sorted(row["case"] for row in rows) == [f"site{index}" for index in range(8)]
