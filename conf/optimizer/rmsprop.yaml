name: rmsprop
_target_: torch.optim.RMSprop
lr: 0.001
alpha: 0.9
