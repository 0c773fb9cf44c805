# @package _global_
# distilgpt2 learns English, and then German with a tenth of the loss on replayed English: plainly,
# and under a budget of 0.05 nats.
# `make guard_language` makes the two files from Debian's fortunes and fortunes-de.
defaults:
  - override /model: hf
  - override /scenario: domains
  - override /data: text
  - override /method: replay
output_dir: multirun_outputs/guard_language
model:
  id: distilbert/distilgpt2
data:
  files: [downloads/english.txt, downloads/german.txt]
scenario:
  steps_per_task: [20, 12]
  batch_size: 4
method:
  alpha: 0.9
optimizer:
  lr: 0.0003
clip: 1
eval:
  schedule: regular
  every: 20
  samples: 16
branch:
  task: 2
  eval:
    every: 2
grid:
  - seed=0
  - branch.mitigation=guard branch.mitigation.guard.budget=0.05 branch.mitigation.guard.samples=16 seed=0
