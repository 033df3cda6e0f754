# SVHN (Netzer et al., 2011; non-commercial), for bundles/classification. Missing files are downloaded into dataset_dir.
source: {_target_: evseg.data.read_svhn, dataset_dir: "@dataset_dir"}
downloads: true
epochs: 8
paper_epochs: 100
augmentations: [{_target_: evseg.transforms.RandBatchAffine, shift: 2, degrees: 8, zoom: 1.1}]
