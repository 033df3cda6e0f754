# The MPC paper's Table 10: the weight of ECE in its controller's reward.
title: "Table 10: weight of ECE in the reward"
datasets: [mnist, cifar10, svhn]
seeds: 1
recipe: {epochs: 33, steps_per_epoch: 30, outliers: 0, light_augmentation: true, "network_def::widths": [16, 32, 48]}
columns: [accuracy, uncalibrated.ece, uncalibrated.mue, uncalibrated.racc]
rows:
  weight 0.1:
    method: mpc_paper
    options: {"controller::reward": {_target_: evseg.control.Reward, ece: 0.1}}
    paper:
      mnist: [0.9927, 0.29, 0.054, 0.9998]
      cifar10: [0.725, 0.415, 0.252, 0.9055]
      svhn: [0.913, 0.407, 0.157, 0.9833]
  weight 1:
    method: mpc_paper
    paper:
      mnist: [0.9925, 0.274, 0.061, 0.9996]
      cifar10: [0.7176, 0.413, 0.255, 0.8996]
      svhn: [0.913, 0.409, 0.153, 0.984]
  weight 2.5:
    method: mpc_paper
    options: {"controller::reward": {_target_: evseg.control.Reward, ece: 2.5}}
    paper:
      mnist: [0.9922, 0.217, 0.06, 0.9997]
      cifar10: [0.7133, 0.315, 0.25, 0.8954]
      svhn: [0.9097, 0.308, 0.153, 0.9833]
  weight 5:
    method: mpc_paper
    options: {"controller::reward": {_target_: evseg.control.Reward, ece: 5}}
    paper:
      mnist: [0.9922, 0.195, 0.056, 0.9997]
      cifar10: [0.7133, 0.205, 0.248, 0.8899]
      svhn: [0.9128, 0.213, 0.15, 0.9847]
  weight 10:
    method: mpc_paper
    options: {"controller::reward": {_target_: evseg.control.Reward, ece: 10}}
    paper:
      mnist: [0.9919, 0.134, 0.055, 0.9994]
      cifar10: [0.7126, 0.128, 0.244, 0.8803]
      svhn: [0.9127, 0.124, 0.154, 0.975]
claims:
  - text: A weight of 10 gives a lower ECE than 0.1 and 1
    column: uncalibrated.ece
    row: weight 10
    below: [weight 0.1, weight 1]
