# The default of model=timm and model=hf. A larger rate would undo their pretraining.
name: adamw
_target_: torch.optim.AdamW
lr: 0.0001
betas: [0.9, 0.99]
weight_decay: 0.01
