# @package _global_
defaults:
  - override /optimizer: adamw_pretrained
model:
  _target_: stability_gap.models.Timm
  id: ???
# Evaluating 3,000 examples after each update would take such a model days on a CPU.
eval:
  schedule: near_switch
  samples: 128
