# The keys and their defaults come from stability_gap/config/schema.py, and
# docs/configuration.md describes them.
defaults:
  - stability_gap_schema
  - _self_
  - optimizer: sgd
  - model: mlp
  - adapter: null
  - scenario: rotated_mnist
  - method: joint
  - data: mnist
  - mitigation: []
  - probe: []
  - optimizer@branch.optimizer: null
  - device: cpu
  - experiment: null
  - override hydra/launcher: joblib
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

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
    header: |
      usage: stability-gap train [--multirun] [--details] [--tolerance SIZE] [KEY=VALUE ...]

      Train on a sequence of tasks and report the stability gap.
    footer: |
      options:
        -m, --multirun  make a run for each combination of KEY=A,B
        --details       print all metrics of a single run, and each window's
        --tolerance N   the depth in points that "no gap" must rule out (default: 3)
        --cfg job       print the settings, and train nothing
        --version       print the version
        --hydra-help    list Hydra's other flags

      examples:
        stability-gap train optimizer=rmsprop
        stability-gap train scenario=split_class method=replay mitigation=curriculum
        stability-gap train --multirun optimizer=sgd,adam seed=0,1,2
