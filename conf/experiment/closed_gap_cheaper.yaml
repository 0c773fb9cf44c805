# @package _global_
# A search for closed_gap's result at less cost, or for a depth of 0.1, on the validation split.
# Sparse evaluation can only understate a depth, so it serves to rule trials out.
# docs/results/closed-gap.md has the results.
output_dir: multirun_outputs/closed_gap_cheaper
seed: 100
eval:
  split: validation
  samples: all
  schedule: near_switch
  every: 10
grid:
  - >-
    optimizer=nag optimizer.lr=0.3 schedule.restart=false schedule.decay=linear schedule.warmup=50
    mitigation=[lpr] mitigation.lpr.strength=10 mitigation.lpr.only_new=true mitigation.lpr.fade=300
  - >-
    optimizer=adam,rmsprop optimizer.lr=0.003 schedule.restart=false schedule.decay=linear
    mitigation=[curriculum,lpr] mitigation.curriculum.steps=150 mitigation.lpr.strength=4
  - >-
    optimizer=adam,rmsprop optimizer.lr=0.003 schedule.decay=linear schedule.warmup=100
    mitigation=[curriculum,lpr] mitigation.curriculum.steps=150 mitigation.lpr.strength=4
  - >-
    optimizer=rmsprop optimizer.lr=0.001
    mitigation=[curriculum,lpr] mitigation.curriculum.steps=250 mitigation.lpr.strength=4
  - >-
    optimizer=muon optimizer.lr=0.004 +optimizer.ns_steps=2
    mitigation=[curriculum] mitigation.curriculum.steps=250
  - >-
    optimizer=soap optimizer.lr=0.0012 optimizer.precondition_frequency=100
    optimizer.max_precondition_dim=400,784 mitigation=[curriculum] mitigation.curriculum.steps=250
  - optimizer=soap optimizer.lr=0.0008 mitigation=[curriculum] mitigation.curriculum.steps=350
  - >-
    optimizer=soap optimizer.lr=0.0012 mitigation=[curriculum,lpr] mitigation.curriculum.steps=250
    mitigation.lpr.strength=10 mitigation.lpr.only_new=true mitigation.lpr.fade=300
  - >-
    optimizer=soap optimizer.lr=0.0012 mitigation=[curriculum,lpr] mitigation.curriculum.steps=250
    mitigation.lpr.strength=10 mitigation.lpr.only_new=true mitigation.lpr.fade=600
  - >-
    optimizer=soap optimizer.lr=0.002 schedule.restart=false,true schedule.decay=linear
    mitigation=[curriculum,lpr] mitigation.curriculum.steps=250
    mitigation.lpr.strength=10 mitigation.lpr.only_new=true mitigation.lpr.fade=300
