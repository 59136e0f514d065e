# iBOT with ViT-S/16 on ImageNet for 800 epochs, following bytedance/ibot.
_base_ = ['../_base_/imagenet.py', '../_base_/dino_views.py', '../_base_/runtime.py']

model = dict(
    type='IBOT',
    backbone=dict(
        type='MaskedViT',
        arch='deit-small',
        drop_path_rate=0.1,
        mask_token=True,
        init='dino',
    ),
    neck=dict(
        type='MLPNeck',
        hidden_channels=[2048, 2048],
        out_channels=256,
        activation='GELU',
        hidden_norm=False,
        init=0.02,
    ),
    head=dict(
        type='DINOHead',
        num_prototypes=8192,
        teacher_temperature=dict(start=0.07, warmup_start=0.04, warmup_epochs=30),
        learn_gain=True,
    ),
    momentum=dict(start=0.996, end=1.0),
    mask=dict(type='BlockMask', ratio=(0.1, 0.5), prob=0.5, min_patches=16),
)

views = _base_.views
views.view1.transforms[0].scale = views.view2.transforms[0].scale = (0.25, 1.0)
views.local.transforms[0].update(scale=(0.05, 0.25))
views.local.count = 10
preprocess = dict(interpolation='bicubic')

train_dataloader = dict(batch_size=1024)
train_cfg = dict(max_epochs=800)

optim_wrapper = dict(
    optimizer=dict(type='AdamW', lr=5e-4, weight_decay=0.04),
    param_rules=[
        dict(max_ndim=1, decay_mult=0),
        dict(name='head.prototypes', frozen_epochs=1),
    ],
    max_grad_norm=3.0,
    clip_each=True,
)
auto_scale_lr = dict(rule='linear', base_batch_size=256)
param_scheduler = dict(lr=dict(warmup_epochs=10, end=5e-4), weight_decay=dict(end=10))
