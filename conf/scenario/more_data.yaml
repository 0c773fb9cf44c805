_target_: stability_gap.scenarios.more_data
shares: [50, 50]
order_seed: 0
steps_per_task: 500
batch_size: 128
growing: false
control: false
