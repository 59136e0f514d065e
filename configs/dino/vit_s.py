# DINO with ViT-S/16 on ImageNet, with facebookresearch/dino's 8-GPU defaults.
_base_ = ['../_base_/imagenet.py', '../_base_/dino_views.py', '../_base_/runtime.py']

model = dict(
    type='DINO',
    backbone=dict(
        type='MaskedViT',
        arch='deit-small',
        patch_size=16,
        drop_path_rate=0.1,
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
    head=dict(type='DINOHead', num_prototypes=65536, teacher_temperature=0.04),
    momentum=dict(start=0.996, end=1.0),
)

preprocess = dict(interpolation='bicubic')

train_dataloader = dict(batch_size=512)
train_cfg = dict(max_epochs=100)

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
param_scheduler = dict(lr=dict(warmup_epochs=10, end=1e-3), weight_decay=dict(end=10))
