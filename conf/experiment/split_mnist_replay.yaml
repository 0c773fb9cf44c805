# @package _global_
# Experience replay on class-incremental Split-MNIST, with the settings that De Lange, van de Ven
# and Tuytelaars (ICLR 2023) publish at github.com/Mattdl/ContinualEvaluation.
# docs/results/studies.md lists how it differs.
defaults:
  - override /scenario: split_class
  - override /method: replay
output_dir: multirun_outputs/split_mnist_replay
normalise: true
optimizer:
  lr: 0.01
method:
  buffer: 2000
  alpha: 0.3
  scale_first: true
scenario:
  steps_per_task: [500, 480, 440, 480, 470] # Ten epochs of each task.
  batch_size: 256
  growing: false
eval:
  samples: 1000
  resample: false
grid:
  - seed=range(5)
