# Evidential deep learning (Sensoy, Kaplan and Kandemir, NeurIPS 2018): ReLU evidence, the squared
# error, and the masked KL annealed over ten epochs.
kl_weight: 1.0 # final KL weight
head: {_target_: evseg.networks.EvidentialHead, activation: relu, classes: "@num_classes"}
fit: {_target_: evseg.losses.SquaredErrorFit}
kl: {_target_: evseg.losses.MaskedKL}
controller: {_target_: evseg.control.Annealed, kl_weight: "@kl_weight"}
