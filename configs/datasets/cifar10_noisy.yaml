# CIFAR-10 with 20% wrong training labels, for bundles/classification. The validation and test labels stay correct.
source: {_target_: evseg.data.read_cifar10, dataset_dir: "@dataset_dir"}
downloads: true
epochs: 18
paper_epochs: 200
label_noise: 0.2
augmentations: [{_target_: evseg.transforms.RandBatchAffine, shift: 2, mirror: true}]
