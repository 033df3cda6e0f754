# The source of the configs in bundles/. After an edit, run: python scripts/write_bundles.py
# A step's config is `shared` plus its entry in `steps`, for each source from this one down, less the unreferenced ids.
unreferenced_options: {train: [dry_run]}
shared:
  bundle_root: "."
  dataset_dir: null
  output_dir: null
  device: {_target_: evseg.bundle.resolve_device}
  precision: auto
  seed: 0
  overwrite: false
  tensorboard: false
  plan: null
  num_classes: "$len(@plan['class_names'])"
  network_def: {_target_: evseg.networks.build_network, plan: "@plan"}
  head: {_target_: evseg.networks.EvidentialHead, activation: margin, classes: "@num_classes"}
  network: {_target_: evseg.bundle.load_network, network: "@network_def", bundle_root: "@bundle_root", device: "@device"}
  novelty_network: {_target_: evseg.bundle.add_novelty_output, network: "@network", bundle_root: "@bundle_root"}
  calibration: {_target_: evseg.bundle.load_calibration, bundle_root: "@bundle_root", inferer: "@inferer"}
  manifest: {_target_: evseg.data.load_split_manifest, bundle_root: "@bundle_root"}
  validate:
    dataset: {_target_: evseg.data.select_subset, data: "@data", split: "@split", roles: [validation]}
    dataloader: {_target_: evseg.data.FullImageLoader, dataset: "@validate::dataset", plan: "@plan"}
  calibrator:
    _target_: evseg.calibration.Calibrator
    network: "@network"
    inferer: "@inferer"
    head: "@head"
    validation: "@validate::dataloader"
    density_fitter: {_target_: evseg.calibration.DensityFitter, data: "@data", split: "@split", plan: "@plan"}
  running_config: null # set by initialize
  initialize: [{_target_: evseg.bundle.initialize}]
  run: ["$@evaluator.run()"]

steps:
  train:
    kl_weight: 1.0
    start_from: null
    dry_run: false
    half_weights: false
    fit: {_target_: evseg.losses.LogFit}
    kl: {_target_: evseg.losses.MaskedKL}
    controller:
      {_target_: evseg.control.PairedController, classes: "@num_classes", kl_weight: "@kl_weight", seed: "@seed"}
    loss:
      _target_: evseg.losses.EvidentialLoss
      head: "@head"
      fit: "@fit"
      kl: "@kl"
      discount_prior: true
      recover_evidence: true
    manifest: {_target_: evseg.data.load_split_manifest, bundle_root: "@start_from"}
    split: {_target_: evseg.data.split_cases, cases: "@cases", seed: "@seed", parent_manifest: "@manifest"}
    network:
      {_target_: evseg.bundle.initialize_network, network: "@network_def", start_from: "@start_from", device: "@device"}
    optimizer:
      _target_: torch.optim.AdamW
      params: "$@network.parameters()"
      lr: "@learning_rate"
      weight_decay: "@weight_decay"
      fused: true
    train:
      dataset: {_target_: evseg.data.select_subset, data: "@data", split: "@split", roles: [train]}
      inferer: {_target_: evseg.inferers.FlipSlidingWindowInferer, precision: "@precision"}
      handlers:
        - {_target_: evseg.handlers.LinearSchedule, optimizer: "@optimizer", warmup: 0.05, final: 0.0}
        - _target_: evseg.handlers.ControllerHandler
          controller: "@controller"
          loss: "@loss"
          network: "@network"
          validation: "@validate::dataloader"
          inferer: "@inferer"
        - _target_: evseg.handlers.History
          output_dir: "@output_dir"
          loss: "@loss"
          controller: "@controller"
          classes: "@num_classes"
          validator: "@validate::evaluator"
        - _target_: evseg.handlers.Resume
          output_dir: "@output_dir"
          parts:
            {network: "@network", optimizer: "@optimizer", controller: "@controller", history: "@train::handlers::2"}
          every: 1
        - {_target_: evseg.handlers.ProgressBar}
        - {_target_: evseg.handlers.create_tensorboard_handler, output_dir: "@output_dir", enabled: "@tensorboard"}
      trainer:
        _target_: evseg.engines.Trainer
        device: "@device"
        max_epochs: "@epochs"
        train_data_loader: "@train::dataloader"
        network: "@network"
        optimizer: "@optimizer"
        loss_function: "@loss"
        inferer: "@train::inferer"
        train_handlers: "@train::handlers"
    validate::inferer: "@inferer"
    validate::handlers:
      - _target_: evseg.handlers.MetricsHandler
        head: "@head"
        metrics:
          - {_target_: evseg.metrics.ProperScores}
          - {_target_: evseg.metrics.CalibrationError}
          - {_target_: evseg.metrics.ErrorRanking}
    validate::evaluator:
      _target_: evseg.engines.Evaluator
      device: "@device"
      val_data_loader: "@validate::dataloader"
      network: "@network"
      inferer: "@validate::inferer"
      key_val_metric: "@validate::key_metric"
      val_handlers: "@validate::handlers"
    workflow:
      _target_: evseg.bundle.TrainingWorkflow
      running_config: "@running_config"
      output_dir: "@output_dir"
      trainer: "@train::trainer"
      network: "@network"
      history: "@train::handlers::2"
      calibrator: "@calibrator"
      plan: "@plan"
      split: "@split"
      parent_manifest: "@manifest"
      overwrite: "@overwrite"
      half_weights: "@half_weights"
    run: ["$@workflow.run()"]

  calibrate:
    output_dir: runs/calibrated
    split: {_target_: evseg.data.select_calibration_cases, cases: "@cases", manifest: "@manifest", seed: "@seed"}
    workflow:
      _target_: evseg.bundle.CalibrationWorkflow
      running_config: "@running_config"
      output_dir: "@output_dir"
      calibrator: "@calibrator"
      split: "@split"
      parent_manifest: "@manifest"
      overwrite: "@overwrite"
    run: ["$@workflow.run()"]

  evaluate:
    output_dir: scores
    split: {_target_: evseg.data.select_evaluation_cases, cases: "@cases", manifest: "@manifest"}
    dataset: {_target_: evseg.data.select_subset, data: "@data", split: "@split", roles: [test]}
    dataloader: {_target_: evseg.data.FullImageLoader, dataset: "@dataset", plan: "@plan"}
    scores: {_target_: evseg.handlers.MetricsHandler, head: "@head", scaling: "@calibration", intervals: true}
    uncalibrated: {_target_: evseg.handlers.MetricsHandler, head: "@head", key: uncalibrated}
    handlers:
      - "@scores"
      - "@uncalibrated"
      - {_target_: evseg.handlers.ScoreWriter, output_dir: "@output_dir", scores: "@scores", split: "@split", overwrite: "@overwrite"}
      - {_target_: evseg.handlers.ProgressBar, title: Evaluating}
      - {_target_: evseg.handlers.create_tensorboard_handler, output_dir: "@output_dir", enabled: "@tensorboard"}
    evaluator:
      _target_: evseg.engines.Evaluator
      device: "@device"
      val_data_loader: "@dataloader"
      network: "@novelty_network"
      inferer: "@inferer"
      key_val_metric: "@key_metric"
      val_handlers: "@handlers"

  inference:
    run_identity: {_target_: evseg.bundle.compute_run_identity, running_config: "@running_config"}
    dataset: &inputs
      _target_: evseg.data.find_inputs
      dataset_dir: "@dataset_dir"
      output_dir: "@output_dir"
      channels: "$@plan['channels']"
      spatial_dims: "$len(@plan['patch'])"
    dataloader: &input_loader {_target_: evseg.data.InferenceLoader, dataset: "@dataset", preprocessing: "@preprocessing"}
    evaluator:
      _target_: evseg.engines.Evaluator
      device: "@device"
      val_data_loader: "@dataloader"
      network: "@novelty_network"
      inferer: "@inferer"
      val_handlers: "@handlers"

  select:
    output_dir: selection
    count: 20
    dataset: *inputs
    dataloader: *input_loader
    workflow:
      _target_: evseg.curation.SelectionWorkflow
      output_dir: "@output_dir"
      count: "@count"
      dataloader: "@dataloader"
      network: "@novelty_network"
      inferer: "@inferer"
      head: "@head"
      calibration: "@calibration"
      plan: "@plan"
      manifest: "@manifest"
      overwrite: "@overwrite"
    run: ["$@workflow.run()"]

  audit:
    output_dir: audit
    skip_trained: false
    assignment:
      _target_: evseg.curation.assign_audit_models
      cases: "@cases"
      bundle_root: "@bundle_root"
      skip_trained: "@skip_trained"
    split: "$@assignment.split"
    workflow:
      _target_: evseg.curation.AuditWorkflow
      output_dir: "@output_dir"
      assignment: "@assignment"
      data: "@data"
      network: "@network"
      inferer: "@inferer"
      head: "@head"
      calibration: "@calibration"
      plan: "@plan"
      overwrite: "@overwrite"
    run: ["$@workflow.run()"]
