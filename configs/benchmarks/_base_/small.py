# For a few hundred annotated images and any backbone. It takes minutes on a CPU.
_base_ = ['transfer.py']

data = dict(holdout=0.1)
train_dataloader = dict(batch_size=8)
train_cfg = dict(max_steps=300)
optim_wrapper = dict(
    optimizer=dict(type='AdamW', lr=1e-3, weight_decay=0.05),
    param_rules=[dict(max_ndim=1, decay_mult=0), dict(name='online', lr_mult=0.3)],
    max_grad_norm=5.0,
)
auto_scale_lr = dict(rule='sqrt', base_batch_size=8)
param_scheduler = dict(lr=dict(warmup_share=0.1, end=0))
