# @package _global_
# Gain modulation and two optimizers at the first switch of split CIFAR-10, as Rodriguez-Garcia,
# Ghosh and Ramaswamy run them at github.com/alejandrorg00/ngm-sgd_project. docs/results/papers.md lists
# how it differs.
defaults:
  - override /scenario: split_class
  - override /method: joint_iid
  - override /model: resnet18
  - override /data: cifar10
output_dir: multirun_outputs/rodriguez_garcia_cifar
checkpoint_every: 25
normalise: true
data:
  root: downloads
  verify: false # Our copy has the same images in another order. A download is still checked.
  augment: [crop, flip]
model:
  head_sd: 0.05
  head_bias: false
  channels_last: true
optimizer:
  lr: 0.01
scenario:
  steps_per_task: 400
  batch_size: 256
  growing: false
eval:
  every: 400
  samples: all
branch: # Only to evaluate every step after the switch, and to stop early.
  task: 2
  steps: 70 # The lowest value of each of their 15 runs lies within 68 steps.
  eval:
    every: 1
    new_every: 50
grid:
  - seed=range(3)
  - optimizer=adam optimizer.betas=[0.9,0.999] seed=range(3)
  - optimizer._target_=stability_gap.optimizers.sgd_with_plain_head mitigation=[ngm] mitigation.ngm.rate=0.2 seed=range(3)
