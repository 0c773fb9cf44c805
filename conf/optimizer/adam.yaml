name: adam
_target_: torch.optim.Adam
lr: 0.001
betas: [0.9, 0.99]
