# The built-in configs of format 1, against which migrate.py finds a user's edits. Never edit this file.
segmentation:
  train:
    bundle_root: &id001 {_target_: evseg.bundle.bundle_root}
    dataset_dir: null
    output_dir: runs/segmentation
    device: &id002 {_target_: evseg.engines.pick_device}
    spatial_dims: null
    masks: null
    ignore_value: null
    epochs: 100
    steps_per_epoch: 50
    seed: 0
    kl_weight: 0.1
    learning_rate: $@plan['learning_rate']
    weight_decay: 0.05
    dice_weight: 1.0
    pretrained: timm/resnet18.a1_in1k
    start_from: null
    review_level: 0.8
    flips: false
    precision: auto
    pixel_size: null
    cache_gb: 4.0
    half_weights: false
    overwrite: false
    plan: {_target_: evseg.data.plan.make_plan, summaries: '@survey', split: '@split', dataset_dir: '@dataset_dir', spatial_dims: '@spatial_dims',
      mask_kind: '@masks', ignore_value: '@ignore_value', pixel_size: '@pixel_size'}
    num_classes: $len(@plan['class_names'])
    network_def: &id003 {_target_: evseg.networks.planned_network, plan: '@plan'}
    head: &id004 {_target_: evseg.networks.EvidentialHead, activation: exp, classes: '@num_classes'}
    fit: &id022 {_target_: evseg.losses.LogFit}
    kl: &id023 {_target_: evseg.losses.MaskedKL}
    controller: &id024 {_target_: evseg.control.SurrogateController, classes: '@num_classes', kl_weight: '@kl_weight', seed: '@seed'}
    encoder: &id025
      _target_: evseg.bundle.load_encoder
      network: '@network_def'
      source: '@pretrained'
      frozen: [conv1, bn1]
    network: &id026
      _target_: evseg.engines.place
      network: {_target_: evseg.bundle.start_from, network: '@encoder', root: '@start_from'}
      device: '@device'
    loss: &id027 {_target_: evseg.losses.EvidentialLoss, head: '@head', fit: '@fit', kl: '@kl', dice_weight: '@dice_weight'}
    inferer: &id005 {_target_: evseg.engines.Inferer, patch: '$@plan[''patch'']', flips: '@flips', precision: '@precision'}
    prepare: &id006 {_target_: evseg.transforms.Prepare, plan: '@plan', pixel_size: '@pixel_size'}
    cases: &id007 {_target_: evseg.data.layouts.labelled_cases, dataset_dir: '@dataset_dir'}
    survey: {_target_: evseg.data.plan.survey, cases: '@cases'}
    earlier: &id028 {_target_: evseg.data.split.read_record, bundle_root: '@start_from'}
    split: {_target_: evseg.data.split.split_cases, cases: '@cases', seed: '@seed', earlier: '@earlier', _requires_: '@survey'}
    samples: &id008 {_target_: evseg.transforms.SampleStore, cases: $@split.used, prepare: '@prepare', device: '@device',
      cache_gb: '@cache_gb', scratch_dir: '@output_dir'}
    validation: &id009 {_target_: evseg.transforms.WholeCases, samples: $@samples.of(@split.validation)}
    warp: {_target_: evseg.transforms.planned_warp, plan: '@plan'}
    augmentations: {_target_: evseg.transforms.planned_jitter, plan: '@plan'}
    optimizer: &id029 {_target_: torch.optim.AdamW, params: $@network.parameters(), lr: '@learning_rate', weight_decay: '@weight_decay',
      fused: true}
    schedule: &id030 {_target_: evseg.handlers.LinearSchedule, optimizer: '@optimizer'}
    validator: &id031
      _target_: evseg.engines.Evaluator
      device: '@device'
      batches: '@validation'
      network: '@network'
      inferer: '@inferer'
      handlers:
      - _target_: evseg.handlers.MetricsHandler
        head: '@head'
        metrics:
        - &id015 {_target_: evseg.metrics.Overlap}
        - &id016 {_target_: evseg.metrics.ProperScores}
        - &id017 {_target_: evseg.metrics.CalibrationError}
        - &id018 {_target_: evseg.metrics.ErrorRanking}
    history: &id032 {_target_: evseg.handlers.History, output_dir: '@output_dir', loss: '@loss', controller: '@controller',
      classes: '@num_classes', validator: '@validator'}
    handlers: &id033
    - '@schedule'
    - {_target_: evseg.handlers.ControllerHandler, controller: '@controller', loss: '@loss', network: '@network', validation: '@validation',
      inferer: '@inferer'}
    - '@history'
    - _target_: evseg.handlers.Resume
      output_dir: '@output_dir'
      parts: {network: '@network', optimizer: '@optimizer', controller: '@controller', history: '@history'}
    train:
      dataset: $@samples.of(@split.train)
      dataloader: &id034 {_target_: evseg.transforms.PatchBatches, samples: '@train::dataset', patch: '$@plan[''patch'']',
        batch_size: '$@plan[''batch_size'']', steps: '@steps_per_epoch', seed: '@seed', warp: '@warp', augmentations: '@augmentations',
        foreground: '$@plan[''foreground'']'}
      inferer: &id035 {_target_: evseg.engines.Inferer, precision: '@precision'}
      trainer: {_target_: evseg.engines.Trainer, device: '@device', max_epochs: '@epochs', batches: '@train::dataloader',
        network: '@network', optimizer: '@optimizer', loss: '@loss', inferer: '@train::inferer', handlers: '@handlers'}
    calibrator: &id010
      _target_: evseg.engines.Calibrator
      network: '@network'
      inferer: '@inferer'
      head: '@head'
      validation: '@validation'
      review: {_target_: evseg.transforms.WholeCases, samples: $@samples.of(@split.review)}
      review_level: '@review_level'
      known: $@samples.of(@split.used)
    training: &id036 {_target_: evseg.bundle.Training, output_dir: '@output_dir', trainer: '@train::trainer', network: '@network',
      history: '@history', calibrator: '@calibrator', record: $@split.record(@earlier), plan: '@plan', overwrite: '@overwrite',
      half_weights: '@half_weights'}
    initialize: &id011
    - {_target_: evseg.bundle.initialize}
    run: &id037
    - &id012 {_target_: evseg.bundle.start}
    - $@training.run()
  calibrate:
    bundle_root: *id001
    dataset_dir: null
    output_dir: runs/calibrated
    device: *id002
    flips: false
    precision: auto
    pixel_size: null
    review_level: 0.8
    seed: 0
    cache_gb: 4.0
    overwrite: false
    plan: null
    num_classes: $len(@plan['class_names'])
    network_def: *id003
    head: *id004
    network: &id013 {_target_: evseg.bundle.load_weights, network: '@network_def', root: '@bundle_root', device: '@device'}
    inferer: *id005
    prepare: *id006
    cases: *id007
    record: &id014 {_target_: evseg.data.split.read_record, bundle_root: '@bundle_root'}
    split: &id041 {_target_: evseg.data.split.cases_to_calibrate, cases: '@cases', record: '@record', seed: '@seed'}
    samples: *id008
    validation: *id009
    calibrator: *id010
    recalibration: &id042 {_target_: evseg.bundle.Recalibration, output_dir: '@output_dir', calibrator: '@calibrator', record: $@split.record(@record),
      overwrite: '@overwrite'}
    initialize: *id011
    run: &id043
    - *id012
    - $@recalibration.run()
  evaluate:
    bundle_root: *id001
    dataset_dir: null
    output_dir: scores
    device: *id002
    flips: false
    precision: auto
    pixel_size: null
    cache_gb: 4.0
    plan: null
    num_classes: $len(@plan['class_names'])
    network_def: *id003
    head: *id004
    network: *id013
    inferer: *id005
    prepare: *id006
    calibration: &id020 {_target_: evseg.bundle.load_calibration, root: '@bundle_root'}
    cases: *id007
    record: *id014
    scored: &id044 {_target_: evseg.data.split.cases_to_score, cases: '@cases', record: '@record'}
    samples: {_target_: evseg.transforms.SampleStore, cases: '@scored', prepare: '@prepare', device: '@device', cache_gb: '@cache_gb',
      scratch_dir: '@output_dir'}
    dataset: $@samples.of(@scored)
    scores:
      _target_: evseg.handlers.MetricsHandler
      head: '@head'
      scaling: $@calibration.scaling
      metrics:
      - *id015
      - *id016
      - *id017
      - &id045 {_target_: evseg.metrics.ErrorRanking, threshold: $@calibration.threshold}
      - &id046 {_target_: evseg.calibration.review.ReviewScores, review: $@calibration.review}
      - &id019
        _target_: evseg.metrics.Foreground
        metrics: &id061
        - *id016
        - *id017
        - *id018
    uncalibrated:
      _target_: evseg.handlers.MetricsHandler
      head: '@head'
      key: uncalibrated
      metrics:
      - *id015
      - *id016
      - *id017
      - &id047 {_target_: evseg.metrics.ErrorRanking, threshold: $@calibration.uncalibrated_threshold}
      - *id019
    handlers: &id048
    - '@scores'
    - '@uncalibrated'
    - &id066 {_target_: evseg.export.scores.ScoreWriter, output_dir: '@output_dir', scores: '@scores'}
    evaluator: &id049
      _target_: evseg.engines.Evaluator
      device: '@device'
      batches: {_target_: evseg.transforms.WholeCases, samples: '@dataset'}
      network: '@network'
      inferer: '@inferer'
      handlers: '@handlers'
      title: Scoring
    initialize: *id011
    run: &id050
    - *id012
    - $@evaluator.run()
  inference:
    bundle_root: *id001
    dataset_dir: null
    output_dir: maps
    device: *id002
    flips: false
    precision: auto
    pixel_size: null
    plan: null
    num_classes: $len(@plan['class_names'])
    network_def: *id003
    head: *id004
    network: *id013
    inferer: *id005
    prepare: *id006
    calibration: *id020
    interpreter: {_target_: evseg.export.maps.Interpreter, head: '@head', calibration: '@calibration', prepare: '@prepare'}
    dataset: &id052 {_target_: evseg.data.inputs.find_inputs, dataset_dir: '@dataset_dir', output_dir: '@output_dir', channels: '$@plan[''channels'']'}
    worklist: &id053
      _target_: evseg.export.worklist.Worklist
      output_dir: '@output_dir'
      model: {_target_: evseg.bundle.model_name, root: '@bundle_root'}
      calibration: '@calibration'
      plan: '@plan'
    writers:
    - &id054 {_target_: evseg.export.rasters.write_maps, _mode_: callable}
    - &id055 {_target_: evseg.export.pictures.write_pictures, _mode_: callable}
    - &id056 {_target_: evseg.export.geojson.write_geojson, _mode_: callable}
    - {_target_: evseg.export.dicom_seg.write_dicom_seg, _mode_: callable}
    handlers: &id057
    - {_target_: evseg.export.writer.CaseWriter, interpreter: '@interpreter', writers: '@writers', worklist: '@worklist'}
    evaluator: &id058
      _target_: evseg.engines.Evaluator
      device: '@device'
      batches: {_target_: evseg.export.writer.InputBatches, cases: $@dataset.scans, prepare: '@prepare', worklist: '@worklist'}
      network: '@network'
      inferer: '@inferer'
      handlers: '@handlers'
    slides: &id059 {_target_: evseg.export.slides.SlideExporter, cases: $@dataset.slides, network: '@network', inferer: '@inferer',
      interpreter: '@interpreter', worklist: '@worklist'}
    initialize: *id011
    run: &id060
    - *id012
    - $@evaluator.run()
    - $@slides.run()
    - $@worklist.write()
glas_segmentation:
  train:
    bundle_root: *id001
    dataset_dir: null
    output_dir: runs/glas
    device: *id002
    epochs: 32
    steps_per_epoch: 50
    seed: 0
    kl_weight: 0.1
    learning_rate: $@plan['learning_rate']
    weight_decay: 0.05
    dice_weight: 1.0
    pretrained: timm/resnet18.a1_in1k
    start_from: null
    patient_split: false
    review_level: 0.8
    flips: false
    precision: auto
    pixel_size: null
    cache_gb: 4.0
    half_weights: false
    overwrite: false
    plan: &id038
      spatial_dims: 2
      channels: 3
      class_names: [background, gland]
      class_values: &id021 [0, 1]
      masks:
        kind: instances
        values: *id021
        ignore: null
      intensity: rgb
      mean: [0.485, 0.456, 0.406]
      std: [0.229, 0.224, 0.225]
      clip: null
      spacing: [0.00062, 0.00062]
      scale: 0.5
      patch: [224, 224]
      batch_size: 8
      foreground: 0.0
      learning_rate: 0.0012
    num_classes: $len(@plan['class_names'])
    network_def: &id039 {_target_: evseg.networks.ResNetUNet, in_channels: 3, out_channels: 3}
    head: *id004
    fit: *id022
    kl: *id023
    controller: *id024
    encoder: *id025
    network: *id026
    loss: *id027
    inferer: &id040
      _target_: evseg.engines.Inferer
      patch: $@plan['patch']
      flips: '@flips'
      zooms: [0.75, 1.25]
      precision: '@precision'
    prepare: *id006
    cases: *id007
    earlier: *id028
    split: {_target_: evseg.data.split.split_cases, cases: '@cases', seed: '@seed', validation: 0.11, review: 0.12, test: 0.2,
      by_patient: '@patient_split', resplit: '@patient_split', earlier: '@earlier'}
    samples: {_target_: evseg.transforms.SampleStore, cases: $@split.used, prepare: '@prepare', device: '@device', cache_gb: '@cache_gb',
      scratch_dir: '@output_dir', core_margin: 5}
    validation: *id009
    warp: {_target_: evseg.transforms.Warp}
    augmentations:
    - {_target_: evseg.transforms.StainJitter, mean: '$@plan[''mean'']', std: '$@plan[''std'']', strength: 0.15}
    optimizer: *id029
    schedule: *id030
    validator: *id031
    history: *id032
    handlers: *id033
    train:
      dataset: $@samples.of(@split.train)
      dataloader: *id034
      inferer: *id035
      trainer:
        _target_: evseg.engines.Trainer
        device: '@device'
        max_epochs: '@epochs'
        batches: '@train::dataloader'
        network: '@network'
        optimizer: '@optimizer'
        loss: {_target_: evseg.losses.CoreLoss, classes: '@loss'}
        inferer: '@train::inferer'
        handlers: '@handlers'
    calibrator: *id010
    training: *id036
    initialize: *id011
    run: *id037
  calibrate:
    bundle_root: *id001
    dataset_dir: null
    output_dir: runs/calibrated
    device: *id002
    flips: true
    precision: auto
    pixel_size: null
    review_level: 0.8
    seed: 0
    cache_gb: 4.0
    overwrite: false
    plan: *id038
    num_classes: $len(@plan['class_names'])
    network_def: *id039
    head: *id004
    network: *id013
    inferer: *id040
    prepare: *id006
    cases: *id007
    record: *id014
    split: *id041
    samples: *id008
    validation: *id009
    calibrator: *id010
    recalibration: *id042
    initialize: *id011
    run: *id043
  evaluate:
    bundle_root: *id001
    dataset_dir: null
    output_dir: scores
    device: *id002
    flips: true
    precision: auto
    pixel_size: null
    cache_gb: 4.0
    plan: *id038
    num_classes: $len(@plan['class_names'])
    network_def: *id039
    head: *id004
    network: *id013
    inferer: *id040
    prepare: *id006
    calibration: *id020
    separate: &id051 {_target_: evseg.transforms.SeparateObjects, threshold: 0.4, least_core: 120}
    cases: *id007
    record: *id014
    scored: *id044
    samples: {_target_: evseg.transforms.SampleStore, cases: '@scored', prepare: '@prepare', device: '@device', cache_gb: '@cache_gb',
      scratch_dir: '@output_dir', objects: true}
    dataset: $@samples.of(@scored)
    scores:
      _target_: evseg.handlers.MetricsHandler
      head: '@head'
      scaling: $@calibration.scaling
      metrics:
      - *id015
      - *id016
      - *id017
      - *id045
      - *id046
      - {_target_: evseg.metrics.ObjectScores, separate: '@separate'}
    uncalibrated:
      _target_: evseg.handlers.MetricsHandler
      head: '@head'
      key: uncalibrated
      metrics:
      - *id015
      - *id016
      - *id017
      - *id047
    handlers: *id048
    evaluator: *id049
    initialize: *id011
    run: *id050
  inference:
    bundle_root: *id001
    dataset_dir: null
    output_dir: maps
    device: *id002
    flips: true
    precision: auto
    pixel_size: null
    plan: *id038
    num_classes: $len(@plan['class_names'])
    network_def: *id039
    head: *id004
    network: *id013
    inferer: *id040
    prepare: *id006
    calibration: *id020
    separate: *id051
    interpreter: {_target_: evseg.export.maps.Interpreter, head: '@head', calibration: '@calibration', prepare: '@prepare',
      separate: '@separate'}
    dataset: *id052
    worklist: *id053
    writers:
    - *id054
    - *id055
    - *id056
    handlers: *id057
    evaluator: *id058
    slides: *id059
    initialize: *id011
    run: *id060
classification:
  train:
    bundle_root: *id001
    dataset_dir: null
    output_dir: runs/classification
    device: *id002
    epochs: 30
    seed: 0
    kl_weight: 0.1
    learning_rate: 0.006
    weight_decay: 0.1
    batch_size: 128
    balance: false
    outliers: 0.0625
    paper_epochs: 100
    gpu_epochs: 80
    start_from: null
    precision: auto
    image_size: 64
    downloads: false
    source: &id062 {_target_: evseg.data.image_sets.read_folders, dataset_dir: '@dataset_dir', size: '@image_size'}
    half_weights: false
    overwrite: false
    plan: {_target_: evseg.data.image_sets.plan_images, training: '@train::dataset'}
    num_classes: $len(@plan['class_names'])
    network_def: &id063 {_target_: evseg.networks.ConvNet, in_channels: '$@plan[''channels'']', out_channels: '@num_classes'}
    head: *id004
    fit: *id022
    kl: *id023
    controller: *id024
    network:
      _target_: evseg.engines.place
      network: {_target_: evseg.bundle.start_from, network: '@network_def', root: '@start_from'}
      device: '@device'
    loss: {_target_: evseg.losses.EvidentialLoss, head: '@head', fit: '@fit', kl: '@kl', class_counts: '$@train::dataset.counts
        if @balance else None'}
    inferer: *id035
    earlier: *id028
    split: {_target_: evseg.data.image_sets.split_images, data: '@source', seed: '@seed', earlier: '@earlier'}
    validation: {_target_: evseg.transforms.OrderedImages, data: $@split.part('validation'), plan: '@plan', mixed: true}
    augmentations:
    - {_target_: evseg.transforms.Jiggle, shift: 4, mirror: true}
    optimizer: *id029
    schedule: *id030
    validator:
      _target_: evseg.engines.Evaluator
      device: '@device'
      batches: '@validation'
      network: '@network'
      inferer: '@inferer'
      handlers:
      - _target_: evseg.handlers.MetricsHandler
        head: '@head'
        metrics: *id061
    history: *id032
    handlers: *id033
    train:
      dataset: $@split.part('train')
      dataloader: {_target_: evseg.transforms.ShuffledImages, data: '@train::dataset', plan: '@plan', batch_size: '@batch_size',
        device: '@device', seed: '@seed', augmentations: '@augmentations', outliers: '@outliers'}
      inferer: *id035
      trainer:
        _target_: evseg.engines.Trainer
        device: '@device'
        max_epochs: '@epochs'
        batches: '@train::dataloader'
        network: '@network'
        optimizer: '@optimizer'
        loss: {_target_: evseg.losses.OutlierLoss, classes: '@loss'}
        inferer: '@train::inferer'
        handlers: '@handlers'
    calibrator: &id064 {_target_: evseg.engines.Calibrator, network: '@network', inferer: '@inferer', head: '@head', validation: '@validation',
      balance: '@balance'}
    training: *id036
    initialize: *id011
    run: *id037
  calibrate:
    bundle_root: *id001
    dataset_dir: null
    output_dir: runs/calibrated
    device: *id002
    precision: auto
    balance: false
    image_size: 64
    downloads: false
    source: *id062
    overwrite: false
    plan: null
    num_classes: $len(@plan['class_names'])
    network_def: *id063
    head: *id004
    network: *id013
    inferer: *id035
    record: *id014
    split: {_target_: evseg.data.image_sets.images_to_calibrate, data: '@source', record: '@record', classes: '$@plan[''class_names'']'}
    validation: {_target_: evseg.transforms.OrderedImages, data: '@split', plan: '@plan'}
    calibrator: *id064
    recalibration: *id042
    initialize: *id011
    run: *id043
  evaluate:
    bundle_root: *id001
    dataset_dir: null
    output_dir: scores
    ood_dir: null
    device: *id002
    precision: auto
    image_size: 64
    downloads: false
    source: *id062
    plan: null
    num_classes: $len(@plan['class_names'])
    network_def: *id063
    head: *id004
    network: *id013
    inferer: *id035
    calibration: *id020
    record: *id014
    dataset: {_target_: evseg.data.image_sets.images_to_score, data: '@source', record: '@record', classes: '$@plan[''class_names'']'}
    scores:
      _target_: evseg.handlers.MetricsHandler
      head: '@head'
      scaling: $@calibration.scaling
      metrics:
      - {_target_: evseg.metrics.Predictions}
      - *id016
      - *id017
      - _target_: evseg.metrics.ErrorRanking
        threshold: $@calibration.threshold
        top: &id065 [10, 20, 30, 50, 80, 100]
      - {_target_: evseg.metrics.ClassAccuracy}
    uncalibrated:
      _target_: evseg.handlers.MetricsHandler
      head: '@head'
      key: uncalibrated
      metrics:
      - *id016
      - *id017
      - _target_: evseg.metrics.ErrorRanking
        threshold: $@calibration.uncalibrated_threshold
        top: *id065
    foreign: {_target_: evseg.data.benchmarks.read_foreign, ood_dir: '@ood_dir', channels: '$@plan[''channels'']', size: '$@plan[''patch'']'}
    ood:
      _target_: evseg.handlers.OodHandler
      scores: '@scores'
      batches: {_target_: evseg.transforms.OrderedImages, data: '@foreign', plan: '@plan'}
      inferer: '@inferer'
      threshold: $@calibration.threshold
    handlers:
    - '@scores'
    - '@uncalibrated'
    - '@ood'
    - *id066
    evaluator:
      _target_: evseg.engines.Evaluator
      device: '@device'
      batches: {_target_: evseg.transforms.OrderedImages, data: '@dataset', plan: '@plan'}
      network: '@network'
      inferer: '@inferer'
      handlers: '@handlers'
      title: Scoring
    initialize: *id011
    run: *id050
  inference:
    bundle_root: *id001
    dataset_dir: null
    output_dir: classes
    device: *id002
    precision: auto
    plan: null
    num_classes: $len(@plan['class_names'])
    network_def: *id063
    head: *id004
    network: *id013
    inferer: *id035
    calibration: *id020
    dataset: {_target_: evseg.data.inputs.find_inputs, dataset_dir: '@dataset_dir', output_dir: '@output_dir'}
    handlers:
    - {_target_: evseg.export.classes.ClassWriter, output_dir: '@output_dir', head: '@head', calibration: '@calibration',
      classes: '$@plan[''class_names'']'}
    evaluator:
      _target_: evseg.engines.Evaluator
      device: '@device'
      batches: {_target_: evseg.export.classes.PictureBatches, cases: $@dataset.scans + @dataset.slides, plan: '@plan'}
      network: '@network'
      inferer: '@inferer'
      handlers: '@handlers'
      title: Classifying
    initialize: *id011
    run: *id050
