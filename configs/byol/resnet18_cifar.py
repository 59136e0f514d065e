# BYOL on CIFAR-10. The paper has no such recipe: this is its recipe for a batch of 512,
# with SimSiam's CIFAR network, views and number of epochs.
_base_ = [
    '../_base_/small_images.py',
    '../_base_/cifar_views.py',
    '../_base_/runtime.py',
]

_mlp = dict(type='MLPNeck', hidden_channels=[4096], out_bias=False, init='fan_in')
model = dict(
    type='BYOL',
    backbone=dict(type='ResNet', depth=18, cifar_stem=True, init='fan_in'),
    neck=dict(_mlp, out_channels=256),
    head=dict(type='BYOLHead', predictor=_mlp),
    momentum=dict(start=0.996, end=1.0),  # 1000-epoch value: this run has few steps
)
train_dataloader = dict(batch_size=512)
train_cfg = dict(max_epochs=800)
optim_wrapper = dict(
    optimizer=dict(type='LARS', lr=0.4, momentum=0.9, weight_decay=1.5e-6),
    param_rules=[dict(max_ndim=1, decay_mult=0, adapt=False)],
)
auto_scale_lr = dict(rule='linear', base_batch_size=256)
param_scheduler = dict(lr=dict(warmup_epochs=10, end=0))
