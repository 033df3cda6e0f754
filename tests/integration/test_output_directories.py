"""A user's file is never replaced, an output directory never mixes two runs, and an export continues."""

import multiprocessing
import os
import random
import shutil
import time

import pytest
from helpers import (
    FORMAT1_DIRECTORY,
    GRAYSCALE_BUNDLE_OPTIONS,
    TINY_CLASSIFICATION_OPTIONS,
    get_error_message,
    have_equal_weights,
    read_csv_rows,
    read_image,
    read_json,
    read_metrics,
    run_step,
    write_image,
    write_image_dataset,
)

from evseg.bundle.comparison import compare_models
from evseg.data import find_inputs
from evseg.data.loaders import InferenceLoader
from evseg.export.directories import list_case_files
from evseg.handlers import LinearSchedule, export
from evseg.utils.errors import UserError

POLL_INTERVAL_SECONDS = 0.002


def read_files(directory, include_record=True):
    paths = [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]
    return {
        path.as_posix(): (directory / path).read_bytes()
        for path in paths
        if include_record or not path.name.startswith(".evseg")
    }


def remove_record(directory):
    for path in directory.glob(".evseg*"):
        path.unlink()


def write_user_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("user")


def assert_refused(directory, expected_text, *arguments, **options):
    files = read_files(directory)
    assert expected_text in get_error_message(run_step, *arguments, directory, **options)
    assert read_files(directory) == files


@pytest.fixture
def images(grayscale_dataset, tmp_path):
    return shutil.copytree(grayscale_dataset / "images", tmp_path / "study/images")


@pytest.fixture
def loaded_names(monkeypatch):
    """The name of each case that inference loads."""
    names = []
    load_items = InferenceLoader._load_items

    def load_and_record(loader):
        for item in load_items(loader):
            names.append(item["case"].name)
            yield item

    monkeypatch.setattr(InferenceLoader, "_load_items", load_and_record)
    return names


@pytest.mark.parametrize(
    ("step", "name"),
    [
        *(("evaluate", name) for name in ("cases.csv", "metrics.json")),
        *(("inference", name) for name in ("cases.csv", "report.html", "c7/c7_seg.png", "c7/c7.geojson", "c7")),
        *(("train", name) for name in ("docs/README.md", "configs/train.json", "split.json", "resume/run.json")),
        *(("calibrate", name) for name in ("LICENSE", "models/model.pt")),
    ],
)
def test_user_file_is_refused_before_any_write(step, name, grayscale_bundle, grayscale_dataset, tmp_path):
    write_user_file(tmp_path / name)
    dataset_dir = grayscale_dataset / "images" if step == "inference" else grayscale_dataset
    expected_text = f"{tmp_path / name}: would be replaced"
    assert_refused(tmp_path, expected_text, grayscale_bundle, step, dataset_dir, overwrite=True)


def test_training_keeps_other_files_of_a_project(grayscale_dataset, tmp_path):
    names = ["resume/cv.pdf", "docs/notes.md", "configs/own.json", "tensorboard/events", "mlruns.db"]
    for name in names:
        write_user_file(tmp_path / name)
    for seed in (0, 1):
        options = GRAYSCALE_BUNDLE_OPTIONS | {"epochs": 1, "seed": seed, "overwrite": True}
        run_step("segmentation", "train", grayscale_dataset, tmp_path, **options)
    run_step(tmp_path, "evaluate", grayscale_dataset, tmp_path)
    assert {name for name, content in read_files(tmp_path).items() if content == b"user"} == set(names)
    assert os.listdir(tmp_path / "resume") == ["cv.pdf"]
    assert (tmp_path / "models/model.pt").exists()


def test_second_run_into_a_training_directory_is_refused(grayscale_dataset, grayscale_bundle, tmp_path, monkeypatch):
    messages = []
    update_learning_rate = LinearSchedule.__call__

    def start_second_run(schedule, engine):
        if engine.state.iteration == 6:
            for options in ({}, {"seed": 1, "overwrite": True}):
                options = GRAYSCALE_BUNDLE_OPTIONS | options
                messages.append(
                    get_error_message(run_step, "segmentation", "train", grayscale_dataset, tmp_path, **options)
                )
        update_learning_rate(schedule, engine)

    monkeypatch.setattr(LinearSchedule, "__call__", start_second_run)
    run_step("segmentation", "train", grayscale_dataset, tmp_path, **GRAYSCALE_BUNDLE_OPTIONS)
    assert ["in use by another run" in message for message in messages] == [True, True]
    assert have_equal_weights(tmp_path, grayscale_bundle)


def test_calibration_does_not_remove_an_unfinished_run(grayscale_bundle, grayscale_dataset, tmp_path):
    model = shutil.copytree(FORMAT1_DIRECTORY / "interrupted/grayscale", tmp_path / "model")
    assert_refused(model, "unfinished training run", grayscale_bundle, "calibrate", grayscale_dataset)


def test_only_this_runs_results_are_left(gland_bundle, grayscale_bundle, gland_dataset, images, tmp_path, monkeypatch):
    maps = run_step(gland_bundle, "inference", gland_dataset / "testA_1.bmp", tmp_path / "maps")
    files = {name for name in read_files(maps) if name.startswith("testA_1/")}
    assert files == set(list_case_files(maps, "testA_1")), "A writer's file is not checked before the export."
    assert "testA_1/testA_1_instances.png" in files

    (images / "c0.png").rename(images / "testA_1.png")
    run_step(grayscale_bundle, "inference", images, maps)
    assert not (maps / "testA_1/testA_1_instances.png").exists()

    def write_or_fail(result, _):
        if result.name == "c3":
            raise UserError("c3: the last writer failed.")

    (images / "c1.png").unlink()
    (images / "c2.png").write_text("corrupt")
    (images / "c3.png").touch()
    write_user_file(maps / "c1/c1_seg_corrected.png")
    monkeypatch.setitem(export.WRITERS, "dicom_seg", write_or_fail)
    for directory in (maps, tmp_path / "expected"):
        assert "c2.png" in get_error_message(run_step, grayscale_bundle, "inference", images, directory)
    assert read_files(maps, False) == read_files(tmp_path / "expected", False) | {"c1/c1_seg_corrected.png": b"user"}
    assert not (maps / "c2").exists()
    assert not (maps / "c3").exists()


def test_case_is_exported_again_only_if_something_changed(grayscale_bundle, images, tmp_path, loaded_names):
    def list_exported_cases(**options):
        loaded_names.clear()
        run_step(grayscale_bundle, "inference", images, tmp_path / "maps", **options)
        return list(loaded_names)

    assert len(list_exported_cases()) == 8
    expected = read_files(tmp_path / "maps")
    assert list_exported_cases() == []
    assert read_files(tmp_path / "maps") == expected
    status = (images / "c1.png").stat()
    write_image(images / "c1.png", read_image(images / "c1.png")[::-1])
    os.utime(images / "c1.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    (tmp_path / "maps/c2/c2_seg.png").unlink()
    assert list_exported_cases() == ["c1", "c2"]

    write_user_file(tmp_path / "maps/c3/c3_seg.png")
    assert_refused(tmp_path / "maps", "c3_seg.png: was modified", grayscale_bundle, "inference", images)
    assert len(list_exported_cases(overwrite=True)) == 8
    assert len(list_exported_cases(precision="auto")) == 8


def interrupt_export(monkeypatch, case_name, *arguments):
    def write_or_interrupt(result, _):
        if result.name == case_name:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setitem(export.WRITERS, "dicom_seg", write_or_interrupt)
        run_step(*arguments)


def test_interrupted_export_inside_its_inputs(grayscale_bundle, images, monkeypatch, loaded_names):
    maps = run_step(grayscale_bundle, "inference", images / "c0.png", images / "maps")
    interrupt_export(monkeypatch, "c5", grayscale_bundle, "inference", images, maps)
    assert not (maps / "report.html").exists()
    assert len(find_inputs(images, channels=1)) == 8
    loaded_names.clear()
    assert len(read_csv_rows(run_step(grayscale_bundle, "inference", images, maps) / "cases.csv")) == 8
    assert loaded_names == ["c5"]


def test_outputs_beside_their_inputs_are_not_inputs(grayscale_bundle, images, tmp_path):
    study = run_step(grayscale_bundle, "inference", images, images.parent)
    assert len(find_inputs(tmp_path, channels=1)) == 8
    shutil.copy(images / "c0.png", study / "c0")
    assert [case.name for case in find_inputs(study / "c0", channels=1)] == ["c0"]
    assert_refused(study, "is an output in", grayscale_bundle, "inference", study / "c0/c0_overlay.png")


def test_killed_export_continues_to_the_same_files(grayscale_bundle, tmp_path, loaded_names):
    case_count = 24
    images = write_image_dataset(tmp_path / "data", case_count) / "images"
    expected = read_files(run_step(grayscale_bundle, "inference", images, tmp_path / "expected"))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["evseg.bundle", "matplotlib.backends.backend_agg", "torch._dynamo"])
    rng = random.Random(0)
    for index in range(3):
        maps = tmp_path / str(index)
        process = context.Process(target=run_step, args=(grayscale_bundle, "inference", images, maps))
        process.start()
        case_directory = maps / f"c{rng.randrange(case_count)}"
        while process.is_alive() and not case_directory.exists():
            time.sleep(POLL_INTERVAL_SECONDS)
        time.sleep(rng.uniform(0, 0.01))
        process.kill()
        process.join()
        started_count = len(list(maps.glob("c*/")))
        loaded_names.clear()
        assert read_files(run_step(grayscale_bundle, "inference", images, maps)) == expected
        assert len(loaded_names) <= case_count - started_count + export._MAX_PENDING_CASES


def test_classifier_continues_and_keeps_user_files(copy_format1_bundle, tmp_path, loaded_names):
    bundle = copy_format1_bundle("classification")
    images = shutil.copytree(FORMAT1_DIRECTORY / "data/classification/square", tmp_path / "images")
    write_user_file(tmp_path / "study/cases.csv")
    assert_refused(tmp_path / "study", "would be replaced", bundle, "inference", images)
    (images / "case_2.png").rename(tmp_path / "case_2.png")
    run_step(bundle, "inference", images, tmp_path / "classes")
    (tmp_path / "case_2.png").rename(images / "case_2.png")
    (images / "case_5.png").unlink()
    loaded_names.clear()
    rows = read_csv_rows(run_step(bundle, "inference", images, tmp_path / "classes") / "cases.csv")
    assert loaded_names == ["case_2"]
    assert [row["case"] for row in rows] == [case.name for case in find_inputs(images)]


@pytest.mark.parametrize("step", ["evaluate", "inference"])
def test_directory_without_a_record_is_recognized(step, grayscale_bundle, grayscale_dataset, images, tmp_path):
    dataset_dir = images if step == "inference" else grayscale_dataset
    directory = run_step(grayscale_bundle, step, dataset_dir, tmp_path / "output")
    remove_record(directory)
    path = directory / ("c0/c0_seg.png" if step == "inference" else "cases.csv")
    original_time = path.stat().st_mtime
    os.utime(path, (original_time + 3600,) * 2)
    assert_refused(directory, "was modified", grayscale_bundle, step, dataset_dir)
    os.utime(path, (original_time,) * 2)
    (images / "c1.png").unlink()
    expected = read_files(run_step(grayscale_bundle, step, dataset_dir, tmp_path / "expected"))
    assert read_files(run_step(grayscale_bundle, step, dataset_dir, directory)) == expected


def test_interrupted_export_without_a_record_is_recognized(grayscale_bundle, images, monkeypatch):
    interrupt_export(monkeypatch, "c5", grayscale_bundle, "inference", images, images / "maps")
    remove_record(images / "maps")
    assert len(find_inputs(images, channels=1)) == 8
    assert len(read_csv_rows(run_step(grayscale_bundle, "inference", images, images / "maps") / "cases.csv")) == 8


def test_evaluation_counts_the_patients_that_it_leaves_out(tmp_path):
    write_image_dataset(tmp_path, case_count=16)
    for visit, start in (("visit1", 0), ("visit2", 8)):
        rows = [f"images/c{start + index}.png,labels/c{start + index}.png,Miller {index}" for index in range(8)]
        (tmp_path / f"{visit}.csv").write_text("\n".join(["image,label,who", *rows]))
    options = GRAYSCALE_BUNDLE_OPTIONS | {"epochs": 1, "patient_column": "who"}
    bundle = run_step("segmentation", "train", tmp_path / "visit1.csv", tmp_path / "model", **options)
    metrics = read_metrics(run_step(bundle, "evaluate", tmp_path / "visit2.csv", tmp_path / "scores"))
    assert (metrics["cases"], metrics["left_out"]["used_patient"]) == (1, 7)
    assert not any(b"miller" in content.lower() for content in read_files(bundle).values())


def test_comparison_and_evaluation_replace_each_other(grayscale_bundle, grayscale_dataset, tmp_path):
    options = {"dataset_dir": grayscale_dataset, "output_dir": tmp_path}
    write_user_file(tmp_path / "comparison.json")
    assert "would be replaced" in get_error_message(compare_models, [grayscale_bundle] * 2, options)
    assert os.listdir(tmp_path) == ["comparison.json"]
    (tmp_path / "comparison.json").unlink()
    expected = read_files(run_step(grayscale_bundle, "evaluate", grayscale_dataset, tmp_path))
    compare_models([grayscale_bundle] * 2, options)
    assert not (tmp_path / "metrics.json").exists()
    assert read_files(run_step(grayscale_bundle, "evaluate", grayscale_dataset, tmp_path)) == expected


def test_corrected_classes_are_retrained(tmp_path):
    data = shutil.copytree(FORMAT1_DIRECTORY / "data/classification", tmp_path / "data")
    options = TINY_CLASSIFICATION_OPTIONS | {"epochs": 1, "image_size": 16}
    bundle = run_step("classification", "train", data, tmp_path / "model", **options)
    manifest = read_json(bundle / "split.json")
    run_step("classification", "train", data, bundle, **options)
    (data / "square/case_2.png").rename(data / "vertical/case_2.png")
    assert_refused(bundle, "other settings, images or labels", "classification", "train", data, **options)
    run_step("classification", "train", data, bundle, overwrite=True, **options)
    assert read_json(bundle / "split.json")["classes"] != manifest["classes"]
