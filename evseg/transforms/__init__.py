"""Preprocessing, batched augmentation and postprocessing, with dictionary wrappers for ``Compose``."""

from evseg.transforms.factory import build_intensity_augmentations, build_spatial_augmentation
from evseg.transforms.instances import InstanceCoreTargetd, SeparateInstances
from evseg.transforms.intensity import RandColorJitter, RandIntensityJitter, RandStainJitter, RandStainJitterd
from evseg.transforms.masks import DecodeMaskd
from evseg.transforms.postprocessing import EvidentialActivationsd, SeparateInstancesd
from evseg.transforms.preprocessing import LoadScand, Preprocess, Preprocessd
from evseg.transforms.spatial import RandAffineElasticGrid, RandBatchAffine, RandCutout

__all__ = [
    "DecodeMaskd",
    "EvidentialActivationsd",
    "InstanceCoreTargetd",
    "LoadScand",
    "Preprocess",
    "Preprocessd",
    "RandAffineElasticGrid",
    "RandBatchAffine",
    "RandColorJitter",
    "RandCutout",
    "RandIntensityJitter",
    "RandStainJitter",
    "RandStainJitterd",
    "SeparateInstances",
    "SeparateInstancesd",
    "build_intensity_augmentations",
    "build_spatial_augmentation",
]
