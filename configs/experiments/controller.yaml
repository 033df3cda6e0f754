# Compares mpc with softmax and with fixed KL weights where the training labels differ from the test labels.
# The score is accuracy - ECE - MUE. Every row has the same class balancing and calibration.
title: "Label noise and long tail"
datasets: [cifar10_noisy, cifar10_lt]
recipe: {epochs: 33, steps_per_epoch: 60, outliers: 0, light_augmentation: true, "network_def::widths": [16, 32, 48]}
columns: [calibrated_score, score, accuracy, ece, mue, final_kl_weight, final_noise_rate]
rows:
  softmax:
    method: softmax
  fixed at 0.1:
    method: fixed
    options: {kl_weight: 0.1}
  fixed at 1:
    method: fixed
    options: {kl_weight: 1.0}
  fixed at 10:
    method: fixed
    options: {kl_weight: 10.0}
  mpc:
    method: mpc
claims:
  - text: mpc has the highest score after calibration
    column: calibrated_score
    row: mpc
    above: [softmax, fixed at 0.1, fixed at 1, fixed at 10]
  - text: mpc has the highest score before calibration
    column: score
    row: mpc
    above: [softmax, fixed at 0.1, fixed at 1, fixed at 10]
