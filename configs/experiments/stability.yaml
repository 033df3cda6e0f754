# The MPC paper's Table 5 and Figure 3: coefficients of variation over the last fifth of the epochs.
title: "Table 5 and Figure 3: stability"
datasets: [mnist, cifar10, svhn]
recipe: {epochs: 33, steps_per_epoch: 30, outliers: 0, light_augmentation: true, "network_def::widths": [16, 32, 48]}
scatter: true
columns: [kl_weight_cv, prior_0_cv, val_accuracy_cv, final_kl_weight]
rows:
  mpc_paper:
    method: mpc_paper
    paper:
      mnist: [0.135, 0.0039, 0.001]
      cifar10: [0.0122, 0.0003, 0.0106]
      svhn: [0.0368, 0.0009, 0.0044]
  mpc:
    method: mpc
claims:
  - text: The KL weight varies by less than 14%
    column: kl_weight_cv
    row: mpc_paper
    below: [0.14]
  - text: The prior varies by less than 0.4%
    column: prior_0_cv
    row: mpc_paper
    below: [0.004]
