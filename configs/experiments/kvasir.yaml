# Compares mpc with softmax on polyp segmentation, with the automatic plan.
title: "Kvasir-SEG"
datasets: [kvasir]
bundle: segmentation
recipe: {epochs: 8, steps_per_epoch: 25}
columns: [dice, ece, mue, final_kl_weight]
rows:
  softmax:
    method: softmax
  mpc:
    method: mpc
