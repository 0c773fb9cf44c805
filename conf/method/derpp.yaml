name: derpp
_target_: stability_gap.methods.DERPlusPlus
buffer: 2000
alpha: 0.1
beta: 0.5
samples: null
