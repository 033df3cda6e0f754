# Segmentation of 2D or 3D images, with a plan derived from the data.
extends: common
unreferenced_options: {train: [num_outputs]}
shared:
  flips: false
  pixel_size: null
  review_level: 0.8
  cache_gb: 4.0
  masks: null
  ignore_value: null
  class_keys: "$@plan['class_values']"
  num_outputs: "$@num_classes + @plan['instances']"
  separate:
    _target_: evseg.transforms.SeparateInstances
    _disabled_: "$not @plan['instances']"
    threshold: 0.4
    min_core_area: "$@plan['min_core_area']"
    min_object_area: "$@plan['min_object_area']"
    fill_holes: "$@plan['fill_holes']"
  inferer:
    _target_: evseg.inferers.FlipSlidingWindowInferer
    roi_size: "$@plan['patch']"
    flips: "@flips"
    precision: "@precision"
    supports_flips: "$@plan['mirror']"
  preprocessing:
    _target_: monai.transforms.Compose
    transforms:
      - {_target_: evseg.transforms.LoadScand, keys: image}
      - {_target_: evseg.transforms.Preprocessd, keys: image, plan: "@plan", pixel_size: "@pixel_size"}
  image_pattern: null
  label_pattern: null
  roi_pattern: null
  skip_unpaired: false
  patient_column: null
  segments: null
  reviewed: null
  cases:
    _target_: evseg.data.find_labeled_cases
    dataset_dir: "@dataset_dir"
    image_pattern: "@image_pattern"
    label_pattern: "@label_pattern"
    roi_pattern: "@roi_pattern"
    skip_unpaired: "@skip_unpaired"
    patient_column: "@patient_column"
    segments: "@segments"
    reviewed: "@reviewed"
  mask_encoding:
    _target_: evseg.data.resolve_mask_encoding
    split: "@split"
    plan: "@plan"
    dataset_dir: "@dataset_dir"
    mask_kind: "@masks"
    ignore_value: "@ignore_value"
  data:
    _target_: evseg.data.CachedCaseDataset
    split: "@split"
    preprocessing: "@preprocessing"
    plan: "@plan"
    mask_encoding: "@mask_encoding"
    device: "@device"
    cache_gb: "@cache_gb"
    scratch_directory: "@output_dir"
  calibrator::review:
    _target_: evseg.data.FullImageLoader
    dataset: {_target_: evseg.data.select_subset, data: "@data", split: "@split", roles: [review]}
    plan: "@plan"
  calibrator::review_level: "@review_level"
  calibrator::in_distribution:
    {_target_: evseg.data.select_subset, data: "@data", split: "@split", roles: [train, validation, review]}

steps:
  train:
    output_dir: runs/segmentation
    spatial_dims: null
    instances: false
    preset: auto
    epochs: "$@plan['epochs']"
    steps_per_epoch: "$@plan['steps_per_epoch']"
    learning_rate: "$@plan['learning_rate']"
    weight_decay: 0.05
    folds: null
    fold: null
    workflow::cross_validation: "@cross_validation"
    cross_validation:
      _target_: evseg.bundle.CrossValidation
      _disabled_: "$@folds is None or @fold is not None"
      running_config: "@running_config"
      folds: "@folds"
      split: "@split"
      seed: "@seed"
      parent_manifest: "@manifest"
      data: "@data"
      plan: "@plan"
      inferer: "@inferer"
      training_inferer: "@train::inferer"
      scores:
        _target_: evseg.handlers.MetricsHandler
        head: "@head"
        intervals: true
        metrics:
          - {_target_: evseg.metrics.Overlap, class_keys: "@class_keys"}
          - {_target_: evseg.metrics.ProperScores}
          - {_target_: evseg.metrics.CalibrationError}
          - {_target_: evseg.metrics.ErrorRanking}
          - {_target_: evseg.metrics.FailureRanking}
          - {_target_: evseg.metrics.RegionScores, _disabled_: "$not @plan['regions']", plan: "@plan"}
    dice_weight: 1.0
    pretrained: auto
    statistics: {_target_: evseg.data.compute_case_statistics, cases: "@cases"}
    mask_encoding::statistics: "@statistics"
    split:
      _target_: evseg.data.split_cases
      cases:
        _target_: evseg.data.add_class_names
        statistics: "@statistics"
        dataset_dir: "@dataset_dir"
        mask_kind: "@masks"
        ignore_value: "@ignore_value"
        instances: "@instances"
      seed: "@seed"
      parent_manifest: "@manifest"
    inherited_plan:
      {_target_: evseg.bundle.load_inherited_plan, start_from: "@start_from", output_dir: "@output_dir", overwrite: "@overwrite"}
    plan:
      _target_: evseg.data.create_plan
      preset: {_target_: evseg.bundle.resolve_preset, name: "@preset", device: "@device", inherited_plan: "@inherited_plan"}
      allows_pretrained: {_target_: evseg.bundle.allows_pretrained_encoder, running_config: "@running_config"}
      allows_convnext: {_target_: evseg.bundle.allows_convnext_encoder, running_config: "@running_config"}
      inherited_plan: "@inherited_plan"
      statistics: "@statistics"
      split: "@split"
      dataset_dir: "@dataset_dir"
      spatial_dims: "@spatial_dims"
      mask_kind: "@masks"
      ignore_value: "@ignore_value"
      pixel_size: "@pixel_size"
      instances: "@instances"
    data::cores: "$@plan['instances']"
    train::trainer::loss_function: {_target_: evseg.losses.add_core_loss, classes: "@loss", enabled: "$@plan['instances']"}
    network::pretrained: "@pretrained"
    network::frozen_layers: null
    optimizer::params: "@parameter_groups"
    parameter_groups:
      {_target_: evseg.bundle.group_parameters, network: "@network", learning_rate: "@optimizer::lr", pretrained: "@pretrained"}
    loss::dice_weight: "@dice_weight"
    spatial_augmentation: {_target_: evseg.transforms.build_spatial_augmentation, plan: "@plan"}
    augmentations: {_target_: evseg.transforms.build_intensity_augmentations, plan: "@plan"}
    train::dataloader:
      _target_: evseg.data.RandomPatchLoader
      dataset: "@train::dataset"
      plan: "@plan"
      steps_per_epoch: "@steps_per_epoch"
      seed: "@seed"
      spatial_augmentation: "@spatial_augmentation"
      augmentations: "@augmentations"
    validate::key_metric: {iou: {_target_: evseg.handlers.MeanIoU, head: "@head"}}
    +validate::handlers::0::metrics: [{_target_: evseg.metrics.Overlap, class_keys: "@class_keys"}]

  calibrate:
    workflow::members:
      _target_: evseg.bundle.load_members
      network: "@network"
      bundle_root: "@bundle_root"
      split: "@split"
      data: "@data"
      plan: "@plan"

  evaluate:
    surface_tolerance: null
    ensemble: false
    network::ensemble: "@ensemble"
    calibration::ensemble: "@ensemble"
    calibration::precision: "@precision"
    backend: {_target_: evseg.bundle.select_backend, network: "@network", bundle_root: "@bundle_root", precision: "@precision"}
    novelty_network::network: "@backend"
    data::roles: [test]
    data::instances: "$@separate is not None"
    key_metric: {iou: {_target_: evseg.handlers.MeanIoU, head: "@head"}}
    scores::metrics:
      - {_target_: evseg.metrics.Overlap, class_keys: "@class_keys"}
      - {_target_: evseg.metrics.ProperScores}
      - {_target_: evseg.metrics.CalibrationError}
      - {_target_: evseg.metrics.ErrorRanking, threshold: "$@calibration.threshold"}
      - {_target_: evseg.metrics.ReviewScores, review: "$@calibration.review", quality: "$@calibration.quality"}
      - &foreground
        _target_: evseg.metrics.Foreground
        metrics:
          - {_target_: evseg.metrics.ProperScores}
          - {_target_: evseg.metrics.CalibrationError}
          - {_target_: evseg.metrics.ErrorRanking}
      # ObjectScores must keep index 6, which edits of format-1 configs refer to.
      - {_target_: evseg.metrics.ObjectScores, _disabled_: "$@separate is None", separate: "@separate", class_keys: "@class_keys"}
      - {_target_: evseg.metrics.FailureRanking, detector: "$@calibration.familiarity", quality: "$@calibration.quality"}
      - {_target_: evseg.metrics.SurfaceScores, class_keys: "@class_keys", tolerance: "@surface_tolerance"}
      - {_target_: evseg.metrics.SizeScores, class_keys: "@class_keys", calibration: "$@calibration.size"}
      - {_target_: evseg.metrics.RegionScores, _disabled_: "$not @plan['regions']", plan: "@plan", tolerance: "@surface_tolerance"}
    uncalibrated::metrics:
      - {_target_: evseg.metrics.Overlap, class_keys: "@class_keys"}
      - {_target_: evseg.metrics.ProperScores}
      - {_target_: evseg.metrics.CalibrationError}
      - {_target_: evseg.metrics.ErrorRanking, threshold: "$@calibration.uncalibrated_threshold"}
      - *foreground

  select:
    ensemble: false
    network::ensemble: "@ensemble"
    calibration::ensemble: "@ensemble"
    dataset::image_pattern: "@image_pattern"

  audit:
    data::roles: [test]

  inference:
    output_dir: maps
    ensemble: false
    network::ensemble: "@ensemble"
    calibration::ensemble: "@ensemble"
    calibration::precision: "@precision"
    backend: {_target_: evseg.bundle.select_backend, network: "@network", bundle_root: "@bundle_root", precision: "@precision"}
    novelty_network::network: "@backend"
    dataset::image_pattern: "@image_pattern"
    postprocessing:
      _target_: monai.transforms.Compose
      transforms:
        - _target_: evseg.transforms.EvidentialActivationsd
          keys: pred
          head: "@head"
          calibration: "@calibration"
          plan: "@plan"
        - {_target_: evseg.transforms.SeparateInstancesd, _disabled_: "$@separate is None", keys: pred, separate: "@separate"}
    slides: {_target_: evseg.inferers.WholeSlideInferer}
    handlers:
      - _target_: evseg.handlers.ExportHandler
        output_dir: "@output_dir"
        dataloader: "@dataloader"
        plan: "@plan"
        pixel_size: "@pixel_size"
        head: "@head"
        calibration: "@calibration"
        slides: "@slides"
        separate: "@separate"
        run_identity: "@run_identity"
        overwrite: "@overwrite"
        model_name: {_target_: evseg.bundle.get_model_name, bundle_root: "@bundle_root", ensemble: "@ensemble"}
    evaluator::postprocessing: "@postprocessing"
