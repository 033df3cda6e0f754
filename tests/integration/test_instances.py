"""``--instances true`` in the generic bundle, from training to the exported objects."""

import numpy as np
import pytest
import tifffile
from helpers import (
    TINY_GENERIC_OPTIONS,
    get_error_message,
    read_csv_rows,
    read_json,
    read_map,
    read_metrics,
    run_step,
    write_image,
    write_volume,
)

OPTIONS = TINY_GENERIC_OPTIONS | {
    "instances": "true",
    "learning_rate": 0.03,
    "controller::decisions": 2,
    "steps_per_epoch": 60,
    "augmentations": [],
    "network_def::filters": [8, 8, 8, 8, 8, 8],
}


def generate_cells(rng, pair_count):
    """Return an image of pairs of touching cells, which are darker at their edges, and their instance ids."""
    coordinates = np.indices((48, 48))
    centers = [
        (24 * (cell // 2) + 12 + offset, 24 * (cell % 2) + 12 + side)
        for cell in rng.permutation(4)[:pair_count]
        for offset in [rng.integers(-3, 4)]
        for side in (-4.6, 4.6)
    ]
    distances = np.array([np.hypot(coordinates[0] - row, coordinates[1] - column) for row, column in centers])
    instances = (distances.argmin(0) + 1) * (distances.min(0) < 6)
    image = 20 + (instances > 0) * (220 - 20 * distances.min(0)) + rng.normal(0, 4, instances.shape)
    return image.clip(0, 255).astype(np.uint8), instances.astype(np.uint8)


@pytest.fixture(scope="module")
def cell_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cell_dataset")
    rng = np.random.default_rng(0)
    for index in range(12):
        image, instances = generate_cells(rng, 2 + index % 3)
        write_image(directory / f"images/case{index}.png", image)
        write_image(directory / f"labels/case{index}.png", instances)
    return directory


@pytest.fixture(scope="module")
def cell_bundle(cell_dataset, tmp_path_factory):
    options = OPTIONS | {"plan::batch_size": 8, "plan::patch": [24, 24], "plan::strides": [[2, 2], [2, 2]]}
    return run_step("segmentation", "train", cell_dataset, tmp_path_factory.mktemp("cell_bundle"), **options)


def test_touching_objects_are_numbered_counted_and_listed(cell_bundle, tmp_path):
    write_image(tmp_path / "data/a.png", generate_cells(np.random.default_rng(1), 3)[0])
    write_image(tmp_path / "data/empty.png", np.full((48, 48), 20, np.uint8))
    maps = run_step(cell_bundle, "inference", tmp_path / "data", tmp_path / "maps")
    assert {row["case"]: row["count"] for row in read_csv_rows(maps / "cases.csv")} == {"a": "6", "empty": "0"}
    assert (maps / "empty/empty_objects.csv").read_text().strip() == "instance,class,uncertainty,size,size_unit,x,y"

    instances = read_map(maps, "a", "instances")
    uncertainty = read_map(maps, "a", "uncertainty")
    rows = read_csv_rows(maps / "a/a_objects.csv")
    features = read_json(maps / "a/a.geojson")["features"]
    assert [int(row["instance"]) for row in rows] == list(range(1, 7))
    for row, feature in zip(rows, features, strict=False):
        mask = instances == int(row["instance"])
        assert float(row["size"]) == mask.sum()
        assert mask[int(float(row["y"])), int(float(row["x"]))]
        assert float(row["uncertainty"]) == pytest.approx(uncertainty[mask].mean(), rel=1e-4)
        expected = {"uncertainty": float(row["uncertainty"]), "instance": int(row["instance"])}
        assert feature["properties"]["measurements"] == pytest.approx(expected, abs=1e-5)


def test_evaluate_scores_objects(cell_bundle, cell_dataset, tmp_path):
    metrics = read_metrics(run_step(cell_bundle, "evaluate", cell_dataset, tmp_path))
    assert (metrics["object_f1"], metrics["count_error"]) == (1, 0)
    assert {"object_f1", "count_error"} <= metrics["intervals"].keys()
    metadata = read_json(cell_bundle / "configs/metadata.json")
    assert metadata["network_data_format"]["outputs"]["pred"]["num_channels"] == 3


def test_objects_of_a_slide_are_counted_once_across_blocks(cell_bundle, tmp_path):
    image, _ = generate_cells(np.random.default_rng(1), 3)
    pixels = np.repeat(np.tile(image, (2, 16))[..., None], 3, 2)
    tifffile.imwrite(tmp_path / "s.svs", pixels, tile=(64, 64), photometric="rgb")
    maps = run_step(cell_bundle, "inference", tmp_path / "s.svs", tmp_path / "maps", **{"slides::block": 512})
    assert read_csv_rows(maps / "cases.csv")[0]["count"] == str(32 * 6)
    assert len(read_csv_rows(maps / "s/s_objects.csv")) == 32 * 6


def test_components_of_each_class_in_volumes_are_objects(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(10):
        label = np.zeros((16, 16, 16), np.uint8)
        label[1:7, 1:7, 1:7] = label[9:15, 9:15, 9:15] = 3
        label[7:13, 1:7, 1:7] = 7
        label = np.rot90(label, index).copy()
        image = 100.0 * (label == 3) - 100.0 * (label == 7) + rng.normal(0, 5, label.shape)
        write_volume(tmp_path / f"data/imagesTr/v{index}.nii.gz", image.astype(np.float32), np.diag([2, 2, 2, 1]))
        write_volume(tmp_path / f"data/labelsTr/v{index}.nii.gz", label, np.diag([2, 2, 2, 1]))
    (tmp_path / "data/dataset.json").write_text('{"labels": {"background": 0, "bright": 3, "dark": 7}}')
    options = OPTIONS | {"plan::batch_size": 2, "plan::strides": [[2, 2, 2]] * 2}
    bundle = run_step("segmentation", "train", tmp_path / "data", tmp_path / "model", **options)

    maps = run_step(bundle, "inference", tmp_path / "data/imagesTr/v0.nii.gz", tmp_path / "maps")
    (row,) = read_csv_rows(maps / "cases.csv")
    assert (row["count"], row["count_bright"], row["count_dark"]) == ("3", "2", "1")
    (dark,) = [row for row in read_csv_rows(maps / "v0/v0_objects.csv") if row["class"] == "dark"]
    assert [float(dark[axis]) for axis in "ijk"] == pytest.approx([9.5, 3.5, 3.5], abs=0.5)
    assert float(dark["size"]) == 8 * (read_map(maps, "v0", "instances") == int(dark["instance"])).sum()
    metrics = read_metrics(run_step(bundle, "evaluate", tmp_path / "data", tmp_path / "scores"))
    assert (metrics["object_f1_3"], metrics["object_f1_7"]) == (1, 1)


def test_option_that_contradicts_a_fixed_plan_is_refused(cell_dataset, tmp_path):
    message = get_error_message(run_step, "glas_segmentation", "train", cell_dataset, tmp_path, instances="false")
    assert "instances=False contradicts" in message
