# Regularised evidential learning (Pandey and Yu, ICML 2023): exponential evidence, and the log fit
# with a vacuity-weighted term that raises the true class's evidence. The KL is annealed as in edl.
kl_weight: 1.0 # final KL weight
head: {_target_: evseg.networks.EvidentialHead, activation: exp, classes: "@num_classes"}
fit: {_target_: evseg.losses.RedFit}
kl: {_target_: evseg.losses.MaskedKL}
controller: {_target_: evseg.control.Annealed, kl_weight: "@kl_weight"}
