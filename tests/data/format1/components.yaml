imports: [$import torch, $import monai]
output_dir: runs/own
shapes: $[monai.data.create_test_image_2d(32, 32, 3, 8, 3, 0.2, 1, 0) for _ in range(40)]
cases: "$[{'image': image, 'label': label} for image, label in @shapes]"
train_loader: {_target_: DataLoader, dataset: "$@cases[:32]", batch_size: 4, shuffle: true}
val_loader: {_target_: DataLoader, dataset: "$@cases[32:]", batch_size: 4}
network: {_target_: UNet, spatial_dims: 2, in_channels: 1, out_channels: 2, channels: [8, 16], strides: [2]}

head: {_target_: evseg.networks.EvidentialHead}
loss: {_target_: evseg.losses.EvidentialLoss, head: "@head", kl: {_target_: evseg.losses.MaskedKL}, dice_weight: 1.0}
controller: {_target_: evseg.control.SurrogateController, classes: 2, decisions: 8}

evaluator:
  _target_: SupervisedEvaluator
  device: cpu
  val_data_loader: "@val_loader"
  network: "@network"
  val_handlers:
    - _target_: evseg.handlers.MetricsHandler
      head: "@head"
      metrics: [{_target_: evseg.metrics.Overlap}, {_target_: evseg.metrics.CalibrationError}]
trainer:
  _target_: SupervisedTrainer
  device: cpu
  max_epochs: 8
  train_data_loader: "@train_loader"
  network: "@network"
  optimizer: {_target_: torch.optim.Adam, params: "$@network.parameters()", lr: 0.02}
  loss_function: "@loss"
  train_handlers:
    - _target_: evseg.handlers.ControllerHandler
      controller: "@controller"
      loss: "@loss"
      network: "@network"
      validation: "@val_loader"
    - _target_: evseg.handlers.History
      output_dir: "@output_dir"
      loss: "@loss"
      controller: "@controller"
      classes: 2
      validator: "@evaluator"
run: [$@trainer.run()]
