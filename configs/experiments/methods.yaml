# The MPC paper's Table 1, with softmax and evseg's controller added.
title: "Table 1: methods"
datasets: [mnist, cifar10, svhn]
recipe: {epochs: 33, steps_per_epoch: 30, outliers: 0, light_augmentation: true, "network_def::widths": [16, 32, 48]}
columns: [accuracy, uncalibrated.ece, uncalibrated.mue, uncalibrated.racc, ece, mue_confidence, min_recall]
rows:
  softmax:
    method: softmax
  edl:
    method: edl
    paper:
      mnist: [0.991, 0.196, 0.054, 1.0]
      cifar10: [0.597, 0.131, 0.294, 0.813]
      svhn: [0.867, 0.116, 0.167, 0.974]
  red:
    method: red
    paper:
      mnist: [0.992, 0.196, 0.048, 1.0]
      cifar10: [0.602, 0.111, 0.293, 0.821]
      svhn: [0.868, 0.118, 0.164, 0.974]
  mpc_paper:
    method: mpc_paper
    paper:
      mnist: [0.993, 0.274, 0.061, 1.0]
      cifar10: [0.718, 0.413, 0.255, 0.9]
      svhn: [0.913, 0.409, 0.153, 0.984]
  mpc:
    method: mpc
claims:
  - text: MPC has a higher accuracy than EDL and RED
    column: accuracy
    row: mpc_paper
    above: [edl, red]
  - text: MPC has a lower ECE than EDL and RED
    column: uncalibrated.ece
    row: mpc_paper
    below: [edl, red]
  - text: MPC has a lower MUE than EDL and RED
    column: uncalibrated.mue
    row: mpc_paper
    below: [edl, red]
  - text: MPC has a higher RACC than EDL and RED
    column: uncalibrated.racc
    row: mpc_paper
    above: [edl, red]
