# The baseline without evidence: softmax and cross-entropy. Its uncertainty is 1 - confidence.
head: {_target_: evseg.networks.SoftmaxHead, classes: "@num_classes"}
fit: {_target_: evseg.losses.LogFit}
kl: null
controller: {_target_: evseg.control.Controller, kl_weight: 0.0}
