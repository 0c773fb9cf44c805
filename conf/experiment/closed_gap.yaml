# @package _global_
# The winner of closed_gap_search, on the whole test set and on seeds that no choice has seen.
# docs/results/closed-gap.md has the results.
defaults:
  - override /optimizer: soap
  - override /mitigation: [curriculum]
output_dir: multirun_outputs/closed_gap
optimizer:
  lr: 0.0012
mitigation:
  curriculum:
    steps: 250
eval:
  samples: all
  resample: true # No effect on the whole set, but part of the stored runs' names.
grid:
  - seed=range(5,10)
