# For CIFAR-10 and CIFAR-10-LT on a GPU: ResNet-18 at full resolution, SGD, and strong augmentation.
# List it after the dataset's overlay, whose gpu_epochs it uses.
epochs: "@gpu_epochs"
steps_per_epoch: null
batch_size: 512
learning_rate: 0.4
weight_decay: 5.0e-4
network_def:
  _target_: monai.networks.nets.ResNet
  block: basic
  layers: [2, 2, 2, 2]
  block_inplanes: [64, 128, 256, 512]
  spatial_dims: 2
  n_input_channels: "$@plan['channels']"
  conv1_t_size: 3
  no_max_pool: true
  num_classes: "@num_classes"
  bias_downsample: false
optimizer:
  _target_: torch.optim.SGD
  params: "$@network.parameters()"
  lr: "@learning_rate"
  momentum: 0.9
  nesterov: true
  weight_decay: "@weight_decay"
  fused: true
train::handlers::0::warmup: 0.1
augmentations:
  - {_target_: evseg.transforms.RandBatchAffine, shift: 4, mirror: true, degrees: 20, zoom: 1.3, prob: 0.5}
  - {_target_: evseg.transforms.RandColorJitter}
  - {_target_: evseg.transforms.RandCutout}
train::handlers::3::every: 10 # epochs between checkpoints
