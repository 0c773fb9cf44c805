name: reservoir
_target_: stability_gap.methods.Reservoir
buffer: 2000
samples: null
