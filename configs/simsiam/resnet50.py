# SimSiam with ResNet-50 on ImageNet (Chen and He, 2020).
_base_ = ['../_base_/imagenet.py', '../_base_/moco_views.py', '../_base_/runtime.py']

model = dict(
    type='SimSiam',
    backbone=dict(type='ResNet', depth=50),
    neck=dict(
        type='MLPNeck',
        hidden_channels=[2048, 2048],
        out_channels=2048,
        hidden_bias=False,
        out_bias=False,
        out_norm='plain',
    ),
    head=dict(
        type='SimSiamHead',
        predictor=dict(type='MLPNeck', hidden_channels=[512], hidden_bias=False),
    ),
)
train_dataloader = dict(batch_size=512)
train_cfg = dict(max_epochs=100)
micro_batch = 512  # maximum BN batch size per rank

optim_wrapper = dict(
    optimizer=dict(type='SGD', lr=0.05, momentum=0.9, weight_decay=1e-4),
    param_rules=[dict(name='head.predictor', fixed_lr=True)],
)
auto_scale_lr = dict(rule='linear', base_batch_size=256, warmup_from_batch_size=1024)
param_scheduler = dict(lr=dict(warmup_epochs=10, end=0, by_epoch=True))
