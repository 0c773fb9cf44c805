# @package _global_
# Gain modulation and three optimizers on rotated MNIST, as Rodriguez-Garcia, Ghosh and Ramaswamy
# run them at github.com/alejandrorg00/ngm-sgd_project. docs/results/papers.md has the results.
defaults:
  - override /method: joint_iid
output_dir: multirun_outputs/rodriguez_garcia_rotated
model:
  init_sd: [0.01, 0.01, 0.05]
  zero_biases: true
  standardise: [0.1307, 0.3081]
optimizer:
  lr: 0.01
scenario:
  angles: [0, 80, 160]
  steps_per_task: 400
  growing: false
eval:
  schedule: near_switch
  samples: all
  resample: true # No effect on the whole set, but part of the stored runs' names.
grid:
  - optimizer.momentum=0,0.9 seed=range(3)
  - optimizer=adam optimizer.betas=[0.9,0.999] seed=range(3)
  - optimizer.momentum=0 mitigation=[ngm] mitigation.ngm.rate=0.5 seed=range(3)
