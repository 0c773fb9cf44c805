# All that the leaderboard runs. Texts are overrides, as for `stability-gap train`.
# After an edit, `make leaderboard` trains what has changed.

# The most tuning trials that an entry gets, for each scenario and optimizer.
budget: 10
tuning_seed: 100
result_seeds: [0, 1, 2, 3, 4]

# How many points an entry may lie below the most accurate plain one.
margins: {ACC: 1, baseline: 1, anytime-ACC: 2}

shared: eval.schedule=near_switch eval.resample=false

# `lr` is the middle of each optimizer's learning rates.
scenarios:
  thesis:
    title: The thesis's scenario
    overrides: scenario.steps_per_task=150 eval.samples=2000
    lr: {nag: 0.1, rmsprop: 0.001, adam: 0.002}
  small_buffer:
    title: Rotated, with a small buffer
    overrides: >-
      scenario.angles=[0,50,100] scenario.steps_per_task=150 scenario.batch_size=64
      scenario.growing=false method=replay method.buffer=500 eval.samples=2000
    lr: {nag: 0.05, rmsprop: 0.001, adam: 0.001}
  split:
    title: Class-incremental, with replay
    overrides: >-
      scenario=split_class scenario.steps_per_task=100 scenario.batch_size=64
      scenario.growing=false method=replay method.buffer=2000 eval.samples=1000
    lr: {nag: 0.05, rmsprop: 0.001, adam: 0.001}

# An entry's trials are the values that it sweeps over, each at these multiples of `lr`.
rates: [0.5, 1, 2, 4]

entries:
  plain:
    sweep: schedule.warmup=0,30
  curriculum:
    sweep: mitigation=[curriculum] mitigation.curriculum.steps=20,60
  adaptive_curriculum:
    sweep: mitigation=[adaptive_curriculum] mitigation.adaptive_curriculum.floor=0.1,0.3
  balanced:
    sweep: mitigation=[balanced]
    rates: [0.0625, 0.125, 0.25, 0.5, 1, 2, 4, 8]
  lpr:
    sweep: mitigation=[lpr] mitigation.lpr.strength=0.5,4
  projection:
    sweep: mitigation=[projection] mitigation.projection.rule=agem,gem
  neuronal_decay:
    sweep: mitigation=[neuronal_decay] mitigation.neuronal_decay.strength=1e-6,1e-5
    rates: [0.25, 0.5, 1, 2, 4]
  ngm:
    sweep: mitigation=[ngm] mitigation.ngm.rate=0.1,0.4
    rates: [0.1, 0.3, 1, 3]
  er_ace:
    sweep: mitigation=[er_ace] schedule.warmup=0,30
    scenarios: [split]
  ncm:
    sweep: mitigation=[ncm] schedule.warmup=0,30
  curriculum+lpr:
    sweep: mitigation=[curriculum,lpr] mitigation.curriculum.steps=20 mitigation.lpr.strength=0.5,4
  guard:
    sweep: mitigation=[guard] mitigation.guard.budget=1,4
