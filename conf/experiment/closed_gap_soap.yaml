# @package _global_
# closed_gap without its curriculum, on the same seeds: what is owed to SOAP alone.
defaults:
  - override /optimizer: soap
output_dir: multirun_outputs/closed_gap_soap
optimizer:
  lr: 0.0012
eval:
  samples: all
  resample: true # No effect on the whole set. closed_gap has it, and is compared with this.
grid:
  - seed=range(5,10)
