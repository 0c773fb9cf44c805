_target_: stability_gap.models.lora
rank: 8
alpha: 16
dropout: 0
targets: null
