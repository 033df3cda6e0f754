# The MPC paper's classification recipe: ResNet-18 with the ImageNet stem, Adam at a constant 1e-4, no
# augmentation. List it after the dataset's overlay, whose paper_epochs it uses.
epochs: "@paper_epochs"
steps_per_epoch: null
learning_rate: 1.0e-4
network_def:
  _target_: monai.networks.nets.ResNet
  block: basic
  layers: [2, 2, 2, 2]
  block_inplanes: [64, 128, 256, 512]
  spatial_dims: 2
  n_input_channels: "$@plan['channels']"
  conv1_t_stride: 2
  num_classes: "@num_classes"
  bias_downsample: false
optimizer: {_target_: torch.optim.Adam, params: "$@network.parameters()", lr: "@learning_rate"}
train::handlers::0::warmup: 0.0
train::handlers::0::final: 1.0
augmentations: []
outliers: 0.0
