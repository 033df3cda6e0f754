# The loss and the ramp of mpc, without a policy: the KL weight is constant after the ramp.
kl_weight: 1.0
head: {_target_: evseg.networks.EvidentialHead, activation: margin, classes: "@num_classes"}
fit: {_target_: evseg.losses.LogFit}
kl: {_target_: evseg.losses.MaskedKL}
controller: {_target_: evseg.control.Controller, kl_weight: "@kl_weight", ramp: 0.3}
