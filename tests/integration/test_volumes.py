"""Training, evaluation and inference on 3D volumes."""

import nibabel
import nrrd
import numpy as np
import pytest
from helpers import (
    TINY_GENERIC_OPTIONS,
    generate_blobs,
    get_error_message,
    read_csv_rows,
    read_json,
    read_metrics,
    run_step,
    write_volume,
)
from scipy.spatial.transform import Rotation

import evseg


def test_evaluation_uses_test_split(volume_bundle, volume_dataset, tmp_path):
    metrics = read_metrics(run_step(volume_bundle, "evaluate", volume_dataset, tmp_path))
    assert metrics["dice"] > 0.8
    assert metrics["foreground_accuracy"] < metrics["accuracy"]
    evaluated_names = [row["case"] for row in read_csv_rows(tmp_path / "cases.csv")]
    assert sorted(evaluated_names) == sorted(read_json(volume_bundle / "split.json")["test"])


def test_orientation_and_file_format_do_not_change_mask(volume_bundle, volume_dataset, tmp_path):
    dataset_dir = tmp_path / "data"
    reference = nibabel.load(volume_dataset / "imagesTr/v1.nii.gz")
    array = np.asanyarray(reference.dataobj)
    rotation = Rotation.from_euler("xz", (12, 20), degrees=True).as_matrix()
    oblique_affine = nibabel.affines.from_matvec(rotation, (5, -7, 9))
    write_volume(dataset_dir / "reference.nii.gz", array, np.eye(4))
    write_volume(dataset_dir / "oblique.nii.gz", array, oblique_affine)
    write_volume(dataset_dir / "anisotropic.nii.gz", array, oblique_affine @ np.diag([0.7, 0.7, 2.5, 1]))
    nibabel.save(reference.as_reoriented([[2, -1], [0, 1], [1, -1]]), dataset_dir / "reoriented.nii.gz")
    big_endian = nibabel.Nifti1Image(array.astype(">i2"), np.eye(4), nibabel.Nifti1Header(endianness=">"))
    big_endian.header["descrip"] = "Patient name"
    nibabel.save(big_endian, dataset_dir / "big_endian.nii")
    nrrd.write(str(dataset_dir / "lps.nrrd"), array, {"space": "LPS", "space directions": np.diag([-1.0, -1, 1])})
    maps = run_step(volume_bundle, "inference", dataset_dir, tmp_path / "maps")

    def load_export(name, kind="seg"):
        return nibabel.load(maps / name / f"{name}_{kind}.nii.gz")

    expected = load_export("reference").get_fdata()
    assert np.unique(expected).tolist() == [0, 3, 7]
    assert load_export("big_endian").header["descrip"] == b""
    for name in ("oblique", "reoriented", "big_endian", "lps"):
        np.testing.assert_array_equal(nibabel.as_closest_canonical(load_export(name)).get_fdata(), expected)
    for name in ("oblique", "reoriented", "anisotropic"):
        source = nibabel.load(dataset_dir / f"{name}.nii.gz")
        for kind in ("seg", "confidence", "uncertainty", "review"):
            exported = load_export(name, kind)
            assert exported.shape == source.shape
            assert exported.header.get_xyzt_units()[0] == "mm"
            np.testing.assert_allclose(exported.affine, source.affine, atol=1e-5)
    row = next(row for row in read_csv_rows(maps / "cases.csv") if row["case"] == "anisotropic")
    expected_volume = (load_export("anisotropic").get_fdata() == 3).sum() * 0.7 * 0.7 * 2.5
    assert (float(row["size_bright"]), row["size_unit"]) == (pytest.approx(expected_volume, 1e-4), "mm3")


def test_multichannel_nnunet_dataset_trains_slice_by_slice(tmp_path):
    dataset_dir = tmp_path / "data"
    rng = np.random.default_rng(0)
    affine = np.diag([0.5, 0.5, 4, 1])
    for index in range(5):
        image, label = (np.repeat(array[..., None], 6, 2) for array in generate_blobs(rng, (40, 40)))
        write_volume(dataset_dir / f"imagesTr/c{index}_0000.nii.gz", image, affine)
        write_volume(dataset_dir / f"imagesTr/c{index}_0001.nii.gz", ~image, affine)
        write_volume(dataset_dir / f"labelsTr/c{index}.nii.gz", label, affine)
    (dataset_dir / "dataset.json").write_text('{"labels": {"background": 0, "a": 1, "b": 2}}')
    bundle = run_step("segmentation", "train", dataset_dir, tmp_path / "model", **TINY_GENERIC_OPTIONS, spatial_dims=2)
    model = evseg.load(bundle)
    assert (model.plan.spatial_dims, model.plan.channels, model.plan.class_names) == (2, 2, ["background", "a", "b"])
    assert len(read_csv_rows(run_step(bundle, "inference", dataset_dir, tmp_path / "maps") / "cases.csv")) == 5

    message = get_error_message(model, image, affine)
    assert all(text in message for text in ("channel", "1", "2"))
