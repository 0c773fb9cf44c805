ncm:
  _target_: stability_gap.mitigations.NearestClassMean
  samples: 500
