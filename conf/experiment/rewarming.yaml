# @package _global_
# distilgpt2 learns English under a rate that warms up and decays. From that trunk it goes on with
# German too, or as a control without it; and with the rate warmed up again, or held at a tenth of
# its peak. `make rewarming` makes the two files from Debian's fortunes and fortunes-de.
defaults:
  - override /model: hf
  - override /scenario: domains
  - override /data: text
output_dir: multirun_outputs/rewarming
model:
  id: distilbert/distilgpt2
data:
  files: [downloads/english.txt, downloads/german.txt]
scenario:
  steps_per_task: [80, 50]
optimizer:
  lr: 0.0003
schedule:
  warmup: 10
  decay: cosine
clip: 1
eval:
  schedule: regular
  every: 20
  new_every: 20
  samples: 24
branch:
  task: 2
  eval:
    every: 2
  scenario:
    control: false
grid:
  - branch.scenario.control=false,true seed=range(3)
  - branch.optimizer.lr=0.00003 branch.schedule.warmup=0 branch.schedule.decay=none branch.scenario.control=false,true seed=range(3)
