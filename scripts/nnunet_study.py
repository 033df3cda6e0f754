"""Trains nnU-Net v2 on a trained bundle's Hippocampus split, and evaluates it on the bundle's test cases.

It requires ``pip install nnunetv2``. All settings are nnU-Net's defaults, except the length of the schedule.
"""

from __future__ import annotations

import argparse
import math
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from peer_scores import evaluate_probabilities

from evseg.data.manifest import MANIFEST_PATH, Manifest
from evseg.utils.device import resolve_device
from evseg.utils.files import read_json, write_json

DATASET_ID = 4
DATASET_NAME = "Dataset004_Hippocampus"
CONFIGURATION = "3d_fullres"
FOLD = 0
STEPS_PER_EPOCH = 10
SPLITS_PATH = Path("preprocessed", DATASET_NAME, "splits_final.json")


def preprocess_dataset(dataset_directory: Path, scratch_directory: Path, manifest: Manifest) -> None:
    """nnU-Net fits no review threshold, so its training split includes the bundle's review cases."""
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning

    raw_directory = scratch_directory / "raw" / DATASET_NAME
    training_names = manifest["train"] + manifest["review"]
    case_names = training_names + manifest["validation"]
    for subdirectory, channel_suffix in (("imagesTr", "_0000"), ("labelsTr", "")):
        (raw_directory / subdirectory).mkdir(parents=True, exist_ok=True)
        for name in case_names:
            source_path = dataset_directory / subdirectory / f"{name}.nii.gz"
            shutil.copy(source_path, raw_directory / subdirectory / f"{name}{channel_suffix}.nii.gz")
    description = {
        "channel_names": {"0": "MRI"},
        "labels": {"background": 0, "anterior": 1, "posterior": 2},
        "numTraining": len(case_names),
        "file_ending": ".nii.gz",
    }
    write_json(raw_directory / "dataset.json", description)
    planning.extract_fingerprints([DATASET_ID], num_processes=1)
    planning.plan_experiments([DATASET_ID])
    planning.preprocess([DATASET_ID], configurations=[CONFIGURATION], num_processes=[1])
    write_json(scratch_directory / SPLITS_PATH, [{"train": training_names, "val": manifest["validation"]}])


def predict_cases(
    model_directory: str, dataset_directory: Path, case_names: Sequence[str]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield each case's probabilities and label."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(device=resolve_device(), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(model_directory, [FOLD])
    reader = predictor.plans_manager.image_reader_writer_class()
    for name in case_names:
        image, properties = reader.read_images([str(dataset_directory / "imagesTr" / f"{name}.nii.gz")])
        _, probability = predictor.predict_single_npy_array(image, properties, save_or_return_probabilities=True)
        label, _ = reader.read_seg(str(dataset_directory / "labelsTr" / f"{name}.nii.gz"))
        yield torch.from_numpy(probability)[None], torch.from_numpy(label).long()[None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset_dir", type=Path, help="the Task04_Hippocampus directory")
    parser.add_argument("bundle", type=Path, help="a bundle trained on dataset_dir")
    parser.add_argument("scratch_dir", type=Path, help="receives nnU-Net's data and results")
    parser.add_argument("--steps", type=int, required=True, help="number of training steps")
    parser.add_argument("--batch_size", type=int, help="overrides the batch size of nnU-Net's plan")
    arguments = parser.parse_args()
    manifest = read_json(arguments.bundle / MANIFEST_PATH)
    for name in ("raw", "preprocessed", "results"):
        os.environ[f"nnUNet_{name}"] = str(arguments.scratch_dir / name)
    from nnunetv2.run.run_training import get_trainer_from_args  # nnU-Net reads the environment at import

    if not (arguments.scratch_dir / SPLITS_PATH).exists():
        preprocess_dataset(arguments.dataset_dir, arguments.scratch_dir, manifest)
    start_time = time.perf_counter()
    trainer = get_trainer_from_args(DATASET_NAME, CONFIGURATION, FOLD, device=resolve_device())
    if arguments.batch_size:
        trainer.configuration_manager.configuration["batch_size"] = arguments.batch_size
    trainer.num_iterations_per_epoch = STEPS_PER_EPOCH
    trainer.num_val_iterations_per_epoch = 1
    trainer.num_epochs = math.ceil(arguments.steps / STEPS_PER_EPOCH)
    trainer.run_training()
    training_minutes = (time.perf_counter() - start_time) / 60

    predictions = predict_cases(trainer.output_folder_base, arguments.dataset_dir, manifest["test"])
    print({"minutes": training_minutes} | evaluate_probabilities(predictions))


if __name__ == "__main__":
    main()
