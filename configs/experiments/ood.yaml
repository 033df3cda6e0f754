# The MPC paper's Table 6: CIFAR-10 with SVHN as the out-of-distribution set, after calibration.
title: "Table 6: out of distribution"
datasets: [cifar10]
seeds: 1
ood: svhn
recipe: {epochs: 33, steps_per_epoch: 30, outliers: 0, light_augmentation: true, "network_def::widths": [16, 32, 48]}
columns: [accuracy_top_10, accuracy_top_20, accuracy_top_30, accuracy_top_50, accuracy_top_80, accuracy_top_100,
          ood_reject_rate, ood_auroc, ood_fpr95]
rows:
  softmax:
    method: softmax
  edl:
    method: edl
    paper:
      cifar10: [0.959, 0.923, 0.885, 0.791, 0.667, 0.597, 0.78]
  red:
    method: red
    paper:
      cifar10: [0.966, 0.938, 0.894, 0.802, 0.678, 0.606, 0.78]
  mpc_paper:
    method: mpc_paper
    paper:
      cifar10: [0.964, 0.955, 0.944, 0.904, 0.796, 0.709, 0.875]
  mpc:
    method: mpc
claims:
  - text: MPC has a higher rejection rate than EDL and RED
    column: ood_reject_rate
    row: mpc_paper
    above: [edl, red]
  - text: MPC has a higher accuracy on its most certain half than EDL and RED
    column: accuracy_top_50
    row: mpc_paper
    above: [edl, red]
