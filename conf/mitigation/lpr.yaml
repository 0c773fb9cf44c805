lpr:
  _target_: stability_gap.mitigations.LPR
  strength: 1.0
  samples: 1000
  every: 30
  only_new: false
  fade: null
