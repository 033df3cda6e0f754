# Every table of the MPC paper, on one page.
title: "The MPC paper's experiments"
experiments:
  - methods
  - reward_terms
  - state_features
  - interval
  - stability
  - ood
  - long_tail
  - glas
  - fixed_kl
  - ece_weight
