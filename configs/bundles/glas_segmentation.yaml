# Gland segmentation on GlaS: the generic bundle with a fixed plan and the official split.
extends: segmentation
shared:
  flips: true
  separate::threshold: 0.6
  plan:
    task: segmentation
    spatial_dims: 2
    channels: 3
    class_names: [background, gland]
    class_values: [0, 1]
    masks: {kind: instances, values: [0, 1], ignore: null}
    intensity: rgb
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]
    clip: null
    spacing: [0.00062, 0.00062]
    scale: 0.5
    patch: [192, 192]
    batch_size: 6
    strides: []
    architecture: convnext_unet
    mirror: true
    foreground: 0.0
    learning_rate: 0.002
    instances: true
    min_core_area: 200
    min_object_area: null
    fill_holes: true
    regions: []
  network_def:
    _target_: evseg.networks.ConvNeXtUNet
    in_channels: 3
    out_channels: 3
    widths: [64, 128, 256, 512]
    depths: [2, 2, 6, 2]
    decoder_widths: [128, 64, 32, 16]

steps:
  train:
    output_dir: runs/glas
    network_def: {_target_: evseg.networks.build_network, plan: "@plan"}
    epochs: 32
    steps_per_epoch: 50
    optimizer::_target_: evseg.engines.Muon
    train::handlers::0::warmup: 0.01
    flips: false
    patient_split: false
    split:
      _target_: evseg.data.split_cases
      cases: "@cases"
      seed: "@seed"
      validation: 0.11
      review: 0.12
      test: 0.2
      by_patient: "$@patient_split or None"
      resplit: "@patient_split"
      parent_manifest: "@manifest"
    mask_encoding::statistics: null
    data::core_margin: 5
