# @package _global_
# The winner of closed_gap_cheaper, on the whole test set and on seeds that no choice has seen.
defaults:
  - override /optimizer: soap
  - override /mitigation: [curriculum, lpr]
output_dir: multirun_outputs/closed_gap_lpr
optimizer:
  lr: 0.0012
mitigation:
  curriculum:
    steps: 250
  lpr:
    strength: 10
    only_new: true
    fade: 300
eval:
  samples: all
  resample: true # No effect on the whole set. closed_gap has it, and is compared with this.
grid:
  - seed=range(10,15)
