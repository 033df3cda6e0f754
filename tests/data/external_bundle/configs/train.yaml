# An overlay of inference.yaml that trains on the even-numbered training images of a directory in the GlaS layout.
epochs: 12
batch_size: 6
labels: "$sorted(glob.glob(@dataset_dir + '/train_*[02468]_anno.bmp'))"
trainer:
  _target_: SupervisedTrainer
  device: cpu
  max_epochs: "@epochs"
  train_data_loader:
    _target_: DataLoader
    batch_size: "@batch_size"
    shuffle: true
    dataset:
      _target_: CacheDataset
      data: "$[{'image': path.replace('_anno', ''), 'label': path} for path in @labels]"
      progress: false
      transform:
        _target_: Compose
        transforms:
          - {_target_: LoadImaged, keys: [image, label], ensure_channel_first: true}
          - {_target_: Zoomd, keys: [image, label], zoom: 0.5, keep_size: false, mode: [bilinear, nearest]}
          - {_target_: ScaleIntensityRanged, keys: image, a_min: 0, a_max: 255, b_min: -1, b_max: 1}
          - {_target_: AsDiscreted, keys: label, threshold: 0.5}
          - {_target_: RandSpatialCropSamplesd, keys: [image, label], roi_size: [48, 48], num_samples: 4}
  network: "@network_def"
  optimizer: {_target_: torch.optim.Adam, params: "$@network_def.parameters()", lr: 0.005}
  loss_function: {_target_: DiceCELoss, to_onehot_y: true, softmax: true}
  decollate: false
  train_handlers:
    - _target_: CheckpointSaver
      save_dir: "$@bundle_root + '/models'"
      save_dict: {model: "@network_def", optimizer: "@trainer::optimizer"}
      save_final: true
      final_filename: model.pt
initialize: [$torch.manual_seed(0)]
run: [$@trainer.run()]
