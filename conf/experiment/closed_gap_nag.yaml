# @package _global_
# The winner of the first round of closed_gap_search. It is cheaper than closed_gap, and just misses
# its goals. docs/results/closed-gap.md has the results.
defaults:
  - override /optimizer: nag
  - override /mitigation: [lpr]
output_dir: multirun_outputs/closed_gap_nag
optimizer:
  lr: 0.15
mitigation:
  lpr:
    strength: 10
    only_new: true
    fade: 200
eval:
  samples: all
  resample: true # No effect on the whole set, but part of the stored runs' names.
grid:
  - seed=range(5)
