# docs/configuration.md describes every key.
defaults:
  - _self_
  - optimizer: sgd
  - model: mlp
  - scenario: rotated_mnist
  - device: cpu
  - experiment: null
  - override hydra/launcher: joblib
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

seed: 0
init_seed: null # Pins the initial weights; null follows `seed`.
output_dir: outputs
threads: null # Cores for one run; null takes all, shared out among the runs of a sweep.

eval:
  every: 1
  samples: 2048 # Images per task and evaluation, or `all`.
  resample: true # false keeps one subset for the whole run.
  split: test # `validation` holds out the last 10,000 training images and evaluates on them.
  engine: auto

grid: [] # For experiment files: each line is a sweep of its own.

hydra:
  output_subdir: null
  sweep:
    dir: ${output_dir}
    subdir: .
  job:
    chdir: false
  help:
    app_name: stability-gap
    header: Train on a sequence of tasks and report the stability gap.
