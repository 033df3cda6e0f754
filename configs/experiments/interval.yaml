# The MPC paper's Table 4: epochs between rewards, and seconds per epoch. The paper's times are from a laptop GPU.
title: "Table 4: reward interval and time"
datasets: [svhn]
seeds: 1
# 110 epochs, so that an interval of 10 also gives 10 policy updates before the last epoch.
recipe: {epochs: 110, steps_per_epoch: 9, outliers: 0, "network_def::widths": [16, 32, 48]}
columns: [accuracy, uncalibrated.ece, uncalibrated.mue, uncalibrated.racc, seconds_per_epoch]
rows:
  edl:
    method: edl
    paper:
      svhn: [0.867, 0.116, 0.167, 0.974, 12.58]
  red:
    method: red
    paper:
      svhn: [0.868, 0.118, 0.164, 0.974, 11.84]
  mpc_paper every 1:
    method: mpc_paper
    options: {"controller::interval": 1}
    paper:
      svhn: [0.908, 0.438, 0.154, 0.982, 34.56]
  mpc_paper every 2:
    method: mpc_paper
    options: {"controller::interval": 2}
    paper:
      svhn: [0.91, 0.426, 0.152, 0.983, 23.54]
  mpc_paper every 3:
    method: mpc_paper
    options: {"controller::interval": 3}
    paper:
      svhn: [0.913, 0.409, 0.153, 0.984, 19.76]
  mpc_paper every 5:
    method: mpc_paper
    options: {"controller::interval": 5}
    paper:
      svhn: [0.911, 0.389, 0.161, 0.983, 14.71]
  mpc_paper every 10:
    method: mpc_paper
    options: {"controller::interval": 10}
    paper:
      svhn: [0.9, 0.363, 0.168, 0.977, 14.16]
  mpc:
    method: mpc
claims:
  - text: An interval of 3 epochs gives the highest accuracy
    column: accuracy
    row: mpc_paper every 3
    above: [mpc_paper every 1, mpc_paper every 2, mpc_paper every 5, mpc_paper every 10]
