# The Meta-Policy Controller as published (Yang, Ma and Chen, arXiv:2510.08938): ReLU evidence, the
# digamma fit and the masked KL, with a policy that is rewarded every third epoch.
kl_weight: 5.0 # initial KL weight: 10 * sigmoid(0)
head: {_target_: evseg.networks.EvidentialHead, activation: relu, classes: "@num_classes"}
fit: {_target_: evseg.losses.DigammaFit}
kl: {_target_: evseg.losses.MaskedKL}
controller:
  _target_: evseg.control.PaperController
  classes: "@num_classes"
  kl_weight: "@kl_weight"
  interval: 3
  seed: "@seed"
