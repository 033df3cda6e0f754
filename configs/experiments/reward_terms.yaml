# The MPC paper's Table 2: ablation of each term of its controller's reward.
title: "Table 2: reward terms"
datasets: [svhn]
seeds: 1
recipe: {epochs: 33, steps_per_epoch: 30, outliers: 0, "network_def::widths": [16, 32, 48]}
columns: [accuracy, uncalibrated.ece, uncalibrated.mue, uncalibrated.racc]
rows:
  ECE + MUE:
    method: mpc_paper
    options: {"controller::reward": {_target_: evseg.control.Reward, accuracy: 0}}
    paper:
      svhn: [0.905, 0.374, 0.166, 0.981]
  ACC + ECE:
    method: mpc_paper
    options: {"controller::reward": {_target_: evseg.control.Reward, mue: 0}}
    paper:
      svhn: [0.906, 0.356, 0.171, 0.977]
  ACC + MUE:
    method: mpc_paper
    options: {"controller::reward": {_target_: evseg.control.Reward, ece: 0}}
    paper:
      svhn: [0.909, 0.447, 0.149, 0.984]
  ACC + ECE + MUE:
    method: mpc_paper
    paper:
      svhn: [0.908, 0.438, 0.154, 0.982]
claims:
  - text: ACC + MUE gives the highest accuracy
    column: accuracy
    row: ACC + MUE
    above: [ECE + MUE, ACC + ECE, ACC + ECE + MUE]
  - text: ACC + MUE gives the lowest MUE
    column: uncalibrated.mue
    row: ACC + MUE
    below: [ECE + MUE, ACC + ECE, ACC + ECE + MUE]
