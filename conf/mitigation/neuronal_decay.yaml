neuronal_decay:
  _target_: stability_gap.mitigations.NeuronalDecay
  strength: 1.0e-5
