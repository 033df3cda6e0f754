# Long-tailed CIFAR-10 with a 100:1 class imbalance, for bundles/classification. The test set stays balanced.
source: {_target_: evseg.data.read_cifar10, dataset_dir: "@dataset_dir"}
downloads: true
epochs: 64
paper_epochs: 200
gpu_epochs: 300
# The class counts of the MPC paper's Table 11. They include the validation images, which are balanced where possible.
split::class_counts: [5000, 2997, 1796, 1077, 645, 387, 232, 139, 83, 50]
split::validation: 0.15
split::max_validation: 30
balance: true # correct for the class frequencies in training, for every method
augmentations:
  - _target_: evseg.transforms.RandBatchAffine
    shift: 4
    mirror: true
    degrees: "$0.0 if @light_augmentation else 20"
    zoom: "$1.0 if @light_augmentation else 1.3"
    prob: 0.5
  - {_target_: evseg.transforms.RandColorJitter, _disabled_: "$@light_augmentation"}
  - {_target_: evseg.transforms.RandCutout, _disabled_: "$@light_augmentation"}
