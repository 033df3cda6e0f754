# The MPC paper's Table 7. Its MPC row reports 64.1%, although its per-class accuracies average 59.1%.
title: "Table 7: long tail"
description: The paper describes no class balancing, so its claims are tested without it.
datasets: [cifar10_lt]
seeds: 1
recipe: {epochs: 33, steps_per_epoch: 60, outliers: 0, light_augmentation: true, "network_def::widths": [16, 32, 48]}
columns: [accuracy, uncalibrated.ece, uncalibrated.mue, uncalibrated.racc,
          accuracy_0, accuracy_1, accuracy_2, accuracy_3, accuracy_4,
          accuracy_5, accuracy_6, accuracy_7, accuracy_8, accuracy_9]
rows:
  edl:
    method: edl
    options: {balance: false}
    paper:
      cifar10_lt: [0.511, 0.088, 0.362, 0.634, 0.951, 0.935, 0.737, 0.562, 0.534, 0.43, 0.403, 0.46, 0.091, 0.009]
  red:
    method: red
    options: {balance: false}
    paper:
      cifar10_lt: [0.532, 0.067, 0.362, 0.653, 0.95, 0.944, 0.75, 0.542, 0.583, 0.332, 0.647, 0.479, 0.055, 0.034]
  mpc_paper:
    method: mpc_paper
    options: {balance: false}
    paper:
      cifar10_lt: [0.641, 0.494, 0.285, 0.844, 0.938, 0.906, 0.562, 0.566, 0.612, 0.262, 0.78, 0.447, 0.473, 0.365]
  edl at 0.1:
    method: edl
    options: {balance: false, kl_weight: 0.1}
  edl at 0.1, balanced:
    method: edl
    options: {kl_weight: 0.1}
  edl, balanced:
    method: edl
  red, balanced:
    method: red
  mpc_paper, balanced:
    method: mpc_paper
  softmax, balanced:
    method: softmax
  mpc, balanced:
    method: mpc
claims:
  - text: MPC has a higher accuracy than EDL and RED
    column: accuracy
    row: mpc_paper
    above: [edl, edl at 0.1, red]
  - text: MPC has a higher recall of the rarest class than EDL and RED
    column: accuracy_9
    row: mpc_paper
    above: [edl, edl at 0.1, red]
  - text: MPC has a lower MUE than EDL and RED
    column: uncalibrated.mue
    row: mpc_paper
    below: [edl, edl at 0.1, red]
