# A small network from scratch at a quarter of the resolution, for comparing many GlaS runs on a CPU.
pretrained: ""
network_def::widths: [16, 32, 64, 96]
network_def::decoder_widths: [48, 32, 16, 16]
plan::scale: 0.25
plan::patch: [96, 96]
plan::batch_size: 8
learning_rate: 0.008
train::handlers::0::warmup: 0.05
