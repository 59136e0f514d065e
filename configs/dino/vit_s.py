# DINO with ViT-S/16 on ImageNet, with facebookresearch/dino's 8-GPU defaults.
_base_ = ['../_base_/imagenet.py', '../_base_/runtime.py']

model = dict(
    type='DINO',
    backbone=dict(
        type='MaskedViT', arch='deit-small', patch_size=16, drop_path_rate=0.1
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

_crop = dict(type='RandomResizedCrop', interpolation='bicubic')
_colour = [
    dict(type='RandomFlip', prob=0.5),
    dict(
        type='ColorJitter',
        brightness=0.4,
        contrast=0.4,
        saturation=0.2,
        hue=0.1,
        prob=0.8,
    ),
    dict(type='RandomGrayscale', prob=0.2),
]
_global = [dict(_crop, size=224, scale=(0.4, 1.0)), *_colour]
_local = [dict(_crop, size=96, scale=(0.05, 0.4)), *_colour]
_blur = dict(type='GaussianBlur', sigma=(0.1, 2.0))
views = dict(
    view1=dict(transforms=[*_global, dict(_blur, prob=1.0)]),
    view2=dict(
        transforms=[*_global, dict(_blur, prob=0.1), dict(type='Solarize', prob=0.2)]
    ),
    local=dict(transforms=[*_local, dict(_blur, prob=0.5)], count=8),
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
