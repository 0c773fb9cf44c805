_target_: stability_gap.scenarios.domains
order: null # Such as [photo, sketch]. null takes all domains.
steps_per_task: 100
batch_size: 32
growing: false
control: false
