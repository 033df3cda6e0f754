# The MPC paper's Table 9 and Figure 2: EDL under fixed KL weights.
title: "Table 9 and Figure 2: fixed KL weights"
datasets: [mnist, cifar10, svhn]
seeds: 1
recipe: {epochs: 33, steps_per_epoch: 30, outliers: 0, light_augmentation: true, "network_def::widths": [16, 32, 48]}
columns: [accuracy, uncalibrated.ece, uncalibrated.mue, uncalibrated.racc]
rows:
  edl at 0.01:
    method: edl
    options: {kl_weight: 0.01}
    paper:
      mnist: [0.992, 0.197, 0.045, 1.0]
      cifar10: [0.577, 0.113, 0.309, 0.794]
      svhn: [0.875, 0.113, 0.168, 0.976]
  edl at 0.1:
    method: edl
    options: {kl_weight: 0.1}
    paper:
      mnist: [0.991, 0.196, 0.054, 1.0]
      cifar10: [0.597, 0.131, 0.294, 0.813]
      svhn: [0.867, 0.116, 0.167, 0.974]
  edl at 1:
    method: edl
    options: {kl_weight: 1.0}
    paper:
      mnist: [0.991, 0.198, 0.062, 0.999]
      cifar10: [0.545, 0.086, 0.27, 0.783]
      svhn: [0.859, 0.142, 0.143, 0.976]
  edl at 10:
    method: edl
    options: {kl_weight: 10.0}
    paper:
      mnist: [0.956, 0.226, 0.04, 0.999]
      cifar10: [0.473, 0.137, 0.151, 0.813]
      svhn: [0.754, 0.207, 0.086, 0.969]
claims:
  - text: A KL weight of 10 gives the lowest accuracy
    column: accuracy
    row: edl at 10
    below: [edl at 0.01, edl at 0.1, edl at 1]
