# MoCo v3 with ResNet-50 on ImageNet for 100 epochs, following facebookresearch/moco-v3.
_base_ = [
    '../_base_/imagenet.py',
    '../_base_/solarized_views.py',
    '../_base_/runtime.py',
]

_mlp = dict(type='MLPNeck', hidden_channels=[4096], hidden_bias=False, out_bias=False)
model = dict(
    type='MoCoV3',
    backbone=dict(type='ResNet', depth=50, zero_init_residual=True),
    neck=dict(_mlp, out_channels=256, out_norm='plain'),
    predictor=_mlp,
    momentum=dict(start=0.99, end=1.0),
    temperature=1.0,
)

views = _base_.views
views.view1.transforms[0].update(scale=(0.2, 1.0), interpolation='bilinear')
views.view2.transforms[0].update(scale=(0.2, 1.0), interpolation='bilinear')

train_dataloader = dict(batch_size=4096)
train_cfg = dict(max_epochs=100)
micro_batch = 512  # maximum BN batch size per rank: all 4096 on 8 GPUs

optim_wrapper = dict(
    optimizer=dict(type='LARS', lr=0.6, weight_decay=1e-6),
    param_rules=[dict(max_ndim=1, decay_mult=0, adapt=False)],
)
auto_scale_lr = dict(rule='linear', base_batch_size=256)
param_scheduler = dict(lr=dict(warmup_epochs=10, end=0))
