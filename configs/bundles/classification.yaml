# Classification of small images, from class directories or from a benchmark overlay.
extends: common
unreferenced_options: {train: [downloads, paper_epochs, gpu_epochs, light_augmentation], calibrate: [downloads], evaluate: [downloads], audit: [downloads]}
shared:
  image_size: 64
  downloads: false
  balance: false
  inferer: {_target_: evseg.inferers.FlipSlidingWindowInferer, precision: "@precision", supports_flips: false}
  source: {_target_: evseg.data.read_class_directories, dataset_dir: "@dataset_dir", size: "@image_size"}
  data: {_target_: evseg.data.align_classes, images: "@source", plan: "@plan"}
  cases: {_target_: evseg.data.list_image_cases, images: "@data"}
  calibrator::balance: "@balance"

steps:
  train:
    output_dir: runs/classification
    epochs: 30
    paper_epochs: 100
    gpu_epochs: 80
    light_augmentation: false
    steps_per_epoch: null
    batch_size: 128
    learning_rate: 0.006
    weight_decay: 0.1
    optimizer::_target_: evseg.engines.Muon
    outliers: 0.0625
    label_noise: 0.0
    data: {_target_: evseg.data.apply_white_level, images: "@source", plan: "@plan"}
    cases::images: "@source"
    split::review: 0
    split::max_validation: 300
    split::drop_duplicates: true
    plan:
      _target_: evseg.data.create_classification_plan
      images: {_target_: evseg.data.select_subset, data: "@source", split: "@split", roles: [train]}
    train::dataset:
      _target_: evseg.data.add_label_noise
      images: {_target_: evseg.data.select_subset, data: "@data", split: "@split", roles: [train]}
      fraction: "@label_noise"
      seed: "@seed"
    loss::class_counts: {_target_: evseg.data.count_classes, images: "@train::dataset", enabled: "@balance"}
    augmentations: [{_target_: evseg.transforms.RandBatchAffine, shift: 4, mirror: "$@plan['mirror']"}]
    train::dataloader:
      _target_: evseg.data.ShuffledImageLoader
      dataset: "@train::dataset"
      plan: "@plan"
      batch_size: "@batch_size"
      device: "@device"
      seed: "@seed"
      augmentations: "@augmentations"
      outliers: "@outliers"
      steps_per_epoch: "@steps_per_epoch"
    train::trainer::loss_function: {_target_: evseg.losses.OutlierLoss, classes: "@loss"}
    validate::dataloader::shuffle: true
    validate::key_metric: {accuracy: {_target_: evseg.handlers.Accuracy, head: "@head"}}

  calibrate:
    split::review: 0

  evaluate:
    ood_dir: null
    class_keys: "$@plan['class_names']"
    key_metric: {accuracy: {_target_: evseg.handlers.Accuracy, head: "@head"}}
    scores::metrics:
      - {_target_: evseg.metrics.Predictions, class_keys: "@class_keys"}
      - {_target_: evseg.metrics.ProperScores}
      - {_target_: evseg.metrics.CalibrationError}
      - {_target_: evseg.metrics.ErrorRanking, threshold: "$@calibration.threshold", top: [10, 20, 30, 50, 80, 100]}
      - {_target_: evseg.metrics.ClassAccuracy, class_keys: "@class_keys"}
    uncalibrated::metrics:
      - {_target_: evseg.metrics.ProperScores}
      - {_target_: evseg.metrics.CalibrationError}
      - _target_: evseg.metrics.ErrorRanking
        threshold: "$@calibration.uncalibrated_threshold"
        top: [10, 20, 30, 50, 80, 100]
    +handlers:
      - _target_: evseg.handlers.OodHandler
        scores: "@scores"
        batches:
          _target_: evseg.data.FullImageLoader
          dataset:
            _target_: evseg.data.load_ood_images
            ood_dir: "@ood_dir"
            channels: "$@plan['channels']"
            size: "$@plan['patch']"
            white_level: "$@plan['white_level']"
          plan: "@plan"
        inferer: "@inferer"
        threshold: "$@calibration.threshold"

  inference:
    output_dir: classes
    preprocessing: &preprocessing
      _target_: monai.transforms.Compose
      transforms:
        - {_target_: evseg.transforms.LoadScand, keys: image}
        - {_target_: evseg.transforms.Preprocessd, keys: image, plan: "@plan"}
    dataset::channels: 3
    dataloader::batch_size: 256
    handlers:
      - _target_: evseg.handlers.ClassificationExportHandler
        output_dir: "@output_dir"
        dataloader: "@dataloader"
        plan: "@plan"
        head: "@head"
        calibration: "@calibration"
        run_identity: "@run_identity"
        overwrite: "@overwrite"

  select:
    preprocessing: *preprocessing
    dataset::channels: 3
    dataloader::batch_size: 256
