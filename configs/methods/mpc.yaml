# evseg's method, and every bundle's default: margin evidence, the log fit and the masked KL.
# A meta-policy that learns from surrogate episodes sets the KL weight, the label noise rate and the class prior.
kl_weight: 1.0 # initial KL weight
head: {_target_: evseg.networks.EvidentialHead, activation: margin, classes: "@num_classes"}
fit: {_target_: evseg.losses.LogFit}
kl: {_target_: evseg.losses.MaskedKL}
controller:
  _target_: evseg.control.PairedController
  classes: "@num_classes"
  kl_weight: "@kl_weight"
  seed: "@seed"
