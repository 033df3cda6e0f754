# Stronger augmentation, for GlaS runs that are long enough to overfit.
spatial_augmentation: {_target_: evseg.transforms.RandAffineElasticGrid, zoom: 1.55, stretch: 1.25, elastic: 0.035}
augmentations:
  - {_target_: evseg.transforms.RandStainJitter, mean: "$@plan['mean']", std: "$@plan['std']", strength: 0.25}
  - {_target_: evseg.transforms.RandColorJitter, strength: 0.6}
