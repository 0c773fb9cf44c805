guard:
  _target_: stability_gap.guard.GuardedUpdates
  budget: 1.0 # In the score's unit: points of accuracy, or nats.
  samples: 1500 # Of each task's training examples, held out as its probe.
