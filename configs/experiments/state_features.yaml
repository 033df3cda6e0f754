# The MPC paper's Table 3: ablation of each state feature of its controller.
title: "Table 3: state features"
datasets: [svhn]
seeds: 1
recipe: {epochs: 33, steps_per_epoch: 30, outliers: 0, "network_def::widths": [16, 32, 48]}
columns: [accuracy, uncalibrated.ece, uncalibrated.mue, uncalibrated.racc]
rows:
  all:
    method: mpc_paper
    paper:
      svhn: [0.913, 0.4091, 0.1532, 0.984]
  no accuracy:
    method: mpc_paper
    options: {"controller::features": [evidence, loss, progress, val_accuracy, kl_weight]}
    paper:
      svhn: [0.9075, 0.4321, 0.1581, 0.9808]
  no evidence:
    method: mpc_paper
    options: {"controller::features": [accuracy, loss, progress, val_accuracy, kl_weight]}
    paper:
      svhn: [0.9099, 0.4529, 0.1506, 0.9846]
  no loss:
    method: mpc_paper
    options: {"controller::features": [accuracy, evidence, progress, val_accuracy, kl_weight]}
    paper:
      svhn: [0.9086, 0.449, 0.1516, 0.9831]
  no progress:
    method: mpc_paper
    options: {"controller::features": [accuracy, evidence, loss, val_accuracy, kl_weight]}
    paper:
      svhn: [0.9065, 0.4347, 0.1538, 0.9839]
  no val_accuracy:
    method: mpc_paper
    options: {"controller::features": [accuracy, evidence, loss, progress, kl_weight]}
    paper:
      svhn: [0.9065, 0.4329, 0.153, 0.9827]
  no kl_weight:
    method: mpc_paper
    options: {"controller::features": [accuracy, evidence, loss, progress, val_accuracy]}
    paper:
      svhn: [0.9068, 0.4406, 0.1549, 0.9826]
claims:
  - text: Removing any feature lowers the accuracy
    column: accuracy
    row: all
    above: [no accuracy, no evidence, no loss, no progress, no val_accuracy, no kl_weight]
