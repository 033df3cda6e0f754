# CIFAR-10 (Krizhevsky, 2009), for bundles/classification. Missing files are downloaded into dataset_dir.
source: {_target_: evseg.data.read_cifar10, dataset_dir: "@dataset_dir"}
downloads: true
epochs: 30
paper_epochs: 200
augmentations:
  - {_target_: evseg.transforms.RandBatchAffine, shift: "$2 if @light_augmentation else 4", mirror: true}
  - {_target_: evseg.transforms.RandColorJitter, _disabled_: "$@light_augmentation"}
  - {_target_: evseg.transforms.RandCutout, _disabled_: "$@light_augmentation", size: 0.3}
