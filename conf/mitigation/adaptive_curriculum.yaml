adaptive_curriculum:
  _target_: stability_gap.mitigations.AdaptiveCurriculum
  floor: 0.0
  momentum: 0.95
