network_def: {_target_: monai.networks.nets.SegResNet, spatial_dims: "$len(@plan['patch'])",
              in_channels: "$@plan['channels']", out_channels: "@num_classes", blocks_down: [1, 1], blocks_up: [1]}
