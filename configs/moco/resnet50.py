# MoCo v2 with ResNet-50 on ImageNet, with the defaults of facebookresearch/moco.
_base_ = ['../_base_/imagenet.py', '../_base_/moco_views.py', '../_base_/runtime.py']

model = dict(
    type='MoCo',
    backbone=dict(type='ResNet', depth=50, zero_init_residual=False),
    neck=dict(
        type='MLPNeck', hidden_channels=[2048], out_channels=128, hidden_norm=False
    ),
    momentum=0.999,
    temperature=0.2,
    queue_size=65536,
    norm_groups=8,
)
train_dataloader = dict(batch_size=256)
train_cfg = dict(max_epochs=200)

optim_wrapper = dict(
    optimizer=dict(type='SGD', lr=0.03, momentum=0.9, weight_decay=1e-4)
)
auto_scale_lr = dict(rule='linear', base_batch_size=256)
param_scheduler = dict(lr=dict(end=0, by_epoch=True))
