# MNIST (LeCun, Cortes and Burges), for bundles/classification. Missing files are downloaded into dataset_dir.
source: {_target_: evseg.data.read_mnist, dataset_dir: "@dataset_dir"}
downloads: true
epochs: 10
paper_epochs: 50
network_def::widths: [32, 64, 96]
augmentations: [{_target_: evseg.transforms.RandBatchAffine, shift: 2, degrees: 12, zoom: 1.12}]
