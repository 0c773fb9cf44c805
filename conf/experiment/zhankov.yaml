# @package _global_
# Joint training with and without neuronal decay, as Zhankov runs it at
# github.com/zkkv/neuronal-decay. docs/results/papers.md has the results, and lists how it differs.
defaults:
  - override /optimizer: adam
output_dir: multirun_outputs/zhankov
checkpoint_every: 100
model:
  hidden: [2048, 2048]
optimizer:
  betas: [0.9, 0.999]
scenario:
  angles: [0, 80, 160]
  batch_size: 512
eval:
  schedule: near_switch
  samples: 2048
  resample: true
grid:
  - seed=0
  - mitigation=[neuronal_decay] mitigation.neuronal_decay.strength=1e-5 seed=0
