budget: 2
tuning_seed: 7
result_seeds: [0, 1]
margins: {ACC: 10, baseline: 10, anytime-ACC: 10}
shared: accelerate=false model.hidden=[32] eval.samples=100 eval.resample=false
scenarios:
  tiny:
    title: Tiny
    overrides: scenario.angles=[0,90] scenario.steps_per_task=10 scenario.batch_size=32
    lr: {adam: 0.02}
rates: [0.01, 1]
entries:
  plain: {sweep: ""}
