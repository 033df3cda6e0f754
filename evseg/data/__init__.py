"""From dataset directories to cases, splits, plans, datasets and loaders."""

from evseg.data.benchmarks import load_ood_images, read_cifar10, read_mnist, read_svhn
from evseg.data.datasets import CachedCaseDataset, resolve_mask_encoding, select_subset
from evseg.data.glas import GlasDataset
from evseg.data.image_sets import (
    add_label_noise,
    align_classes,
    apply_white_level,
    count_classes,
    create_classification_plan,
    list_image_cases,
    read_class_directories,
)
from evseg.data.inputs import find_inputs
from evseg.data.layouts import find_labeled_cases
from evseg.data.loaders import FullImageLoader, InferenceLoader, RandomPatchLoader, ShuffledImageLoader
from evseg.data.manifest import load_split_manifest
from evseg.data.planner import create_plan
from evseg.data.selection import select_calibration_cases, select_evaluation_cases
from evseg.data.split import split_cases
from evseg.data.statistics import add_class_names, compute_case_statistics

__all__ = [
    "CachedCaseDataset",
    "FullImageLoader",
    "GlasDataset",
    "InferenceLoader",
    "RandomPatchLoader",
    "ShuffledImageLoader",
    "add_class_names",
    "add_label_noise",
    "align_classes",
    "apply_white_level",
    "compute_case_statistics",
    "count_classes",
    "create_classification_plan",
    "create_plan",
    "find_inputs",
    "find_labeled_cases",
    "list_image_cases",
    "load_ood_images",
    "load_split_manifest",
    "read_cifar10",
    "read_class_directories",
    "read_mnist",
    "read_svhn",
    "resolve_mask_encoding",
    "select_calibration_cases",
    "select_evaluation_cases",
    "select_subset",
    "split_cases",
]
