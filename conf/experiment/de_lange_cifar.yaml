# @package _global_
# Experience replay on class-incremental Split CIFAR-10, with the settings that De Lange, van de Ven
# and Tuytelaars (ICLR 2023) publish at github.com/Mattdl/ContinualEvaluation.
# docs/results/papers.md lists how it differs.
defaults:
  - override /scenario: split_class
  - override /method: replay
  - override /model: resnet18
  - override /data: cifar10
output_dir: multirun_outputs/de_lange_cifar
checkpoint_every: 50
normalise: true
switch: reset
model:
  channels_last: true
method:
  buffer: 1000
  alpha: 0.7
  scale_first: true
scenario:
  steps_per_task: 400 # Ten epochs.
  batch_size: 256
  growing: false
eval:
  samples: 1000
grid:
  - seed=range(5)
