# Compares mpc from several initial KL weights with fixed KL weights. The score is accuracy - ECE - MUE, uncalibrated.
title: "No tuning"
datasets: [glas, mnist, cifar10]
columns: [score, validation_score, accuracy, uncalibrated.ece, uncalibrated.mue, final_kl_weight, seconds_per_epoch]
rows:
  fixed at 0.01:
    method: fixed
    options: {kl_weight: 0.01}
  fixed at 0.1:
    method: fixed
    options: {kl_weight: 0.1}
  fixed at 1:
    method: fixed
    options: {kl_weight: 1.0}
  fixed at 10:
    method: fixed
    options: {kl_weight: 10.0}
  mpc from 0.01:
    method: mpc
    options: {kl_weight: 0.01}
  mpc from 0.1:
    method: mpc
    options: {kl_weight: 0.1}
  mpc from 5:
    method: mpc
    options: {kl_weight: 5.0}
  mpc_paper:
    method: mpc_paper
