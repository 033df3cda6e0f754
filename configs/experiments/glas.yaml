# The MPC paper's Table 8, before and after calibration.
title: "Table 8: GlaS"
datasets: [glas]
overlays: [small_glas]
recipe: {epochs: 32, steps_per_epoch: 20}
columns: [iou, uncalibrated.ece, uncalibrated.mue, uncalibrated.mue_confidence, ece, mue, mue_confidence]
rows:
  softmax:
    method: softmax
  edl:
    method: edl
    paper:
      glas: [0.733, 0.127, 0.311]
  red:
    method: red
    paper:
      glas: [0.721, 0.138, 0.294]
  mpc_paper:
    method: mpc_paper
    paper:
      glas: [0.784, 0.255, 0.234]
  mpc:
    method: mpc
claims:
  - text: MPC has a higher IoU than EDL and RED
    column: iou
    row: mpc_paper
    above: [edl, red]
  - text: MPC has a lower MUE than EDL and RED
    column: uncalibrated.mue
    row: mpc_paper
    below: [edl, red]
