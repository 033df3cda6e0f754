"""The baselines of benchmark.py: the same jobs in plain MONAI and torchmetrics, in the model zoo's style."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai import transforms as mt
from monai.data import CacheDataset, DataLoader, Dataset, ThreadDataLoader, set_track_meta
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.losses import DiceCELoss
from torch import Tensor, nn
from torchmetrics import classification

from evseg.bundle import initialize_network
from evseg.networks import ConvNeXtUNet, build_network

TRAINING_KEYS = ("image", "label")
WORKER_COUNT = min(4, os.cpu_count() or 1)  # model zoo bundles typically use 4
DROPOUT_PROBABILITY = 0.2
TIMED_HANDLERS = ("evseg.handlers.LinearSchedule", "evseg.handlers.ControllerHandler")
"""evseg's other train handlers save or log, which the baseline does not."""


def _create_preprocessing(keys: Sequence[str], plan: Mapping[str, Any]) -> list[Any]:
    mean = 255 * np.array(plan["mean"])
    std = 255 * np.array(plan["std"])
    return [
        mt.LoadImaged(keys, ensure_channel_first=True),
        mt.Zoomd(keys, plan["scale"], mode=("area", "nearest")[: len(keys)], keep_size=False),
        mt.NormalizeIntensityd("image", mean, std, channel_wise=True),
    ]


def _list_cases(dataset_directory: Path, names: Sequence[str]) -> list[dict[str, Path]]:
    return [
        {"image": dataset_directory / f"{name}.bmp", "label": dataset_directory / f"{name}_anno.bmp"} for name in names
    ]


def load_validation_batches(dataset_directory: Path, names: Sequence[str], plan: Mapping[str, Any]) -> list[Any]:
    """Return each preprocessed image with its label at the file's resolution."""
    load_label = mt.LoadImaged("label", ensure_channel_first=True)
    preprocessing = mt.Compose([*_create_preprocessing(["image"], plan), load_label])
    cases = map(preprocessing, _list_cases(dataset_directory, names))
    return [{key: case[key].as_tensor()[None] for key in TRAINING_KEYS} for case in cases]


def create_pretrained_network(pretrained: str = "auto", frozen_layers: Sequence[str] | None = ()) -> nn.Module:
    """Return the GlaS bundle's network without its core output. ``frozen_layers=None`` freezes what evseg does."""
    network = ConvNeXtUNet(in_channels=3, out_channels=2)
    return initialize_network(network, device="cpu", pretrained=pretrained, frozen_layers=frozen_layers)


def create_trainer(
    dataset_directory: Path,
    names: Sequence[str],
    plan: Mapping[str, Any],
    network: nn.Module,
    device: torch.device,
    *,
    step_count: int,
    learning_rate: float = 1e-3,
    use_fast_training: bool = False,
) -> SupervisedTrainer:
    """``use_fast_training`` selects MONAI's recipe: a device cache, threaded loading and no meta tracking."""
    cases = _list_cases(dataset_directory, names)
    elastic_options: dict[str, Any] = {
        "prob": 1.0,
        "rotate_range": math.pi,
        "translate_range": (40, 40),
        "scale_range": (0.25, 0.25),
        "mode": ("bilinear", "nearest"),
        "device": device if use_fast_training else None,
    }
    transforms = [
        *_create_preprocessing(TRAINING_KEYS, plan),
        mt.AsDiscreted("label", threshold=0.5),
        *([mt.EnsureTyped(TRAINING_KEYS, device=device, track_meta=False)] if use_fast_training else []),
        mt.RandFlipd(TRAINING_KEYS, 0.5, 0),
        mt.Rand2DElasticd(TRAINING_KEYS, (48, 48), (2, 6), plan["patch"], **elastic_options),
        mt.RandScaleIntensityd("image", 0.15, 1.0, channel_wise=True),
        mt.RandShiftIntensityd("image", 0.1, prob=1.0, channel_wise=True),
    ]
    dataset = CacheDataset(cases, mt.Compose(transforms), progress=False, copy_cache=not use_fast_training)
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=step_count * plan["batch_size"])
    loader_options = {"batch_size": plan["batch_size"], "sampler": sampler}
    if use_fast_training:
        loader: DataLoader = ThreadDataLoader(dataset, **loader_options)
    else:
        loader = DataLoader(dataset, num_workers=WORKER_COUNT, persistent_workers=True, **loader_options)
    optimizer = torch.optim.AdamW(network.to(device).parameters(), learning_rate)
    loss = DiceCELoss(to_onehot_y=True, softmax=True)
    trainer = SupervisedTrainer(device, 1, loader, network, optimizer, loss, amp=True, decollate=not use_fast_training)
    trainer.add_event_handler(Events.STARTED, lambda: set_track_meta(not use_fast_training))
    trainer.add_event_handler(Events.COMPLETED, lambda: set_track_meta(True))
    return trainer


def _apply_dropout(_module: nn.Module, _inputs: Any, features: Tensor) -> Tensor:
    return nn.functional.dropout2d(features, DROPOUT_PROBABILITY)


def create_dropout_network(plan: Mapping[str, Any], **options: Any) -> nn.Module:
    """Return a network with channel dropout after its two deepest stages, in training and in evaluation mode."""
    network: Any = build_network(plan, **options)
    encoder = network.encoder
    for stage in encoder.stages[2:] if isinstance(network, ConvNeXtUNet) else (encoder.layer3, encoder.layer4):
        stage.register_forward_hook(_apply_dropout)
    return network


def _add_maps(data: dict[str, Any]) -> dict[str, Any]:
    probability = data["pred"]
    entropy = torch.special.entr(probability).sum(0, keepdim=True) / math.log(2)
    return data | {
        "seg": probability.argmax(0, keepdim=True),
        "confidence": probability.amax(0, keepdim=True),
        "uncertainty": entropy,
        "review": entropy > 0.5,
    }


def export_maps(
    input_directory: Path,
    output_directory: Path,
    weights_path: Path,
    plan: Mapping[str, Any],
    device: torch.device,
    pass_count: int = 1,
    member_count: int = 1,
) -> None:
    """Write each image's mask, confidence, entropy and review region. ``pass_count`` above 1 selects MC dropout."""
    create_network = create_dropout_network if pass_count > 1 else build_network
    network = nn.ModuleList(create_network(plan) for _ in range(member_count)).to(device)
    for member in network:
        member.load_state_dict(torch.load(weights_path, weights_only=True))
    preprocessing = mt.Compose(_create_preprocessing(["image"], plan))

    def create_writer(key: str, suffix: str, dtype: Any) -> mt.SaveImaged:
        options: Any = {"output_ext": suffix, "output_dtype": dtype, "resample": False, "print_log": False}
        return mt.SaveImaged(key, output_dir=output_directory, output_postfix=key, writer="PILWriter", **options)

    def infer_mean_probability(images: Tensor, members: nn.ModuleList) -> Tensor:
        return torch.stack([member(images)[:, :2].softmax(1) for member in [*members] * pass_count]).mean(0)

    transforms: list[Any] = [
        mt.Invertd("pred", preprocessing, "image", nearest_interp=False),
        _add_maps,
        *(create_writer(key, ".png", np.uint8) for key in ("seg", "review")),
        *(create_writer(key, ".tif", np.float32) for key in ("confidence", "uncertainty")),
    ]
    dataset = Dataset([{"image": path} for path in sorted(input_directory.iterdir())], preprocessing)
    loader = DataLoader(dataset, num_workers=WORKER_COUNT)
    inferer: Any = infer_mean_probability
    SupervisedEvaluator(device, loader, network, inferer=inferer, postprocessing=mt.Compose(transforms), amp=True).run()


def compute_metrics(cases: Sequence[tuple[Tensor, Tensor]]) -> list[float]:
    """Return the ECE, MUE and IoU of pairs of evidential logits and labels."""
    ece = classification.MulticlassCalibrationError(2, validate_args=False)
    roc = classification.BinaryROC(validate_args=False)
    iou = classification.BinaryJaccardIndex(validate_args=False)
    for logits, label in cases:
        alpha = logits.exp() + 1
        strength = alpha.sum(1, keepdim=True)
        prediction = alpha.max(1).indices
        ece.update(alpha / strength, label[:, 0])
        roc.update(2 / strength[:, 0], (prediction != label[:, 0]).long())
        iou.update(prediction, label[:, 0])
    false_positive_rate, true_positive_rate, _ = roc.compute()
    mue = (false_positive_rate + 1 - true_positive_rate).min() / 2
    return [float(ece.compute()), float(mue), float(iou.compute())]
