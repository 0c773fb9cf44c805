curriculum:
  _target_: stability_gap.mitigations.Curriculum
  steps: 100
