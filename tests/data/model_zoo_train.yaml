# A training config in the style of the MONAI model zoo, for tests/integration/test_monai_components.py.
dataset_dir: null
output_dir: null
network: {_target_: UNet, spatial_dims: 2, in_channels: 3, out_channels: 2, channels: [8, 16, 16], strides: [2, 2]}
head: {_target_: evseg.networks.EvidentialHead}
loss: {_target_: evseg.losses.EvidentialLoss, head: "@head", kl: {_target_: evseg.losses.MaskedKL}, dice_weight: 1.0}
deterministic_transforms:
  - {_target_: LoadImaged, keys: [image, label], ensure_channel_first: true}
  - {_target_: ScaleIntensityRanged, keys: image, a_min: 0, a_max: 255, b_min: 0, b_max: 1}
  - {_target_: evseg.transforms.DecodeMaskd, keys: label}
random_transforms:
  - {_target_: evseg.transforms.RandStainJitterd, keys: image}
  - {_target_: RandSpatialCropd, keys: [image, label], roi_size: [64, 64]}

train:
  preprocessing: {_target_: Compose, transforms: "$@deterministic_transforms + @random_transforms"}
  dataset:
    _target_: evseg.data.GlasDataset
    root_dir: "@dataset_dir"
    section: training
    transform: "@train::preprocessing"
  dataloader: {_target_: DataLoader, dataset: "@train::dataset", batch_size: 4, shuffle: true}
  handlers:
    - {_target_: ValidationHandler, validator: "@validate::evaluator", interval: 1}
  trainer:
    _target_: SupervisedTrainer
    device: cpu
    max_epochs: 8
    train_data_loader: "@train::dataloader"
    network: "@network"
    optimizer: {_target_: torch.optim.Adam, params: "$@network.parameters()", lr: 0.02}
    loss_function: "@loss"
    train_handlers: "@train::handlers"

validate:
  preprocessing: {_target_: Compose, transforms: "@deterministic_transforms"}
  dataset:
    _target_: evseg.data.GlasDataset
    root_dir: "@dataset_dir"
    section: validation
    transform: "@validate::preprocessing"
  dataloader: {_target_: DataLoader, dataset: "@validate::dataset", batch_size: 2}
  key_metric:
    val_iou: {_target_: evseg.handlers.MeanIoU, head: "@head"}
  additional_metrics:
    val_ece: {_target_: evseg.handlers.ExpectedCalibrationError, head: "@head"}
    val_mue: {_target_: evseg.handlers.MisclassificationUncertaintyError, head: "@head"}
  handlers:
    - _target_: CheckpointSaver
      save_dir: "@output_dir"
      save_dict: {model: "@network"}
      save_key_metric: true
      key_metric_filename: best.pt
  evaluator:
    _target_: SupervisedEvaluator
    device: cpu
    val_data_loader: "@validate::dataloader"
    network: "@network"
    key_val_metric: "@validate::key_metric"
    additional_metrics: "@validate::additional_metrics"
    val_handlers: "@validate::handlers"
