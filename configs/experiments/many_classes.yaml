# Compares mpc with softmax on the images that scripts/many_classes.py generates.
title: "100 classes"
datasets: [many_classes]
bundle: classification
recipe: {epochs: 12, image_size: 32, outliers: 0, "network_def::widths": [16, 32, 48]}
columns: [accuracy, ece, mue, final_kl_weight]
rows:
  softmax:
    method: softmax
  mpc:
    method: mpc
