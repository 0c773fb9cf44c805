# @package _global_
# A search for closed_gap's result at less cost, or for a depth of 0.1, on the validation split.
# Among the trials with an ACC of 97.5, take the cheapest with a depth of at most 0.25, and the one
# with the least depth. Test those on the seeds 10 to 14.
output_dir: multirun_outputs/closed_gap_cheaper
seed: 100
eval:
  split: validation
  samples: all
grid:
  - >-
    optimizer=muon optimizer.lr=0.002,0.004 mitigation=[curriculum]
    mitigation.curriculum.steps=150,250
  - >-
    optimizer=muon optimizer.lr=0.004 mitigation=[curriculum,guard]
    mitigation.curriculum.steps=150 mitigation.guard.budget=0.25
  - >-
    optimizer=soap optimizer.lr=0.0012 optimizer.precondition_frequency=100
    optimizer.max_precondition_dim=400,784 mitigation=[curriculum] mitigation.curriculum.steps=250
  - optimizer=soap optimizer.lr=0.0008,0.001 mitigation=[curriculum] mitigation.curriculum.steps=350
