# DINOv2's short recipe: ViT-L/16 on ImageNet-1k, following facebookresearch/dinov2.
_base_ = ['../_base_/imagenet.py', '../_base_/dino_views.py', '../_base_/runtime.py']

model = dict(
    type='DINOv2',
    backbone=dict(
        type='MaskedViT',
        arch='large',
        drop_path_rate=0.3,
        uniform_drop_path=True,
        layer_scale=1e-5,
        mask_token=True,
        position_resize='offset',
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
        num_prototypes=65536,
        teacher_temperature=dict(
            start=0.07, warmup_start=0.04, warmup_share=0.3, warmup_limit=0.3
        ),
        learn_gain=True,
    ),
    momentum=dict(start=0.992, end=1.0),
    mask=dict(type='BlockMask', ratio=(0.1, 0.5), prob=0.5),
)

views = _base_.views
views.view1.transforms[0].scale = views.view2.transforms[0].scale = (0.32, 1.0)
views.local.transforms[0].update(scale=(0.05, 0.32))
preprocess = dict(interpolation='bicubic')

train_dataloader = dict(batch_size=2048)
train_cfg = dict(max_iters=125_000)

optim_wrapper = dict(
    optimizer=dict(type='AdamW', lr=4e-3, weight_decay=0.04),
    param_rules=[
        dict(max_ndim=1, decay_mult=0),
        dict(name='online.backbone.patch_embed', lr_mult=0.2),
        dict(name='head.prototypes', frozen_epochs=2),  # 1,250 steps
    ],
    layer_decay=0.9,
    max_grad_norm=3.0,
)
auto_scale_lr = dict(rule='sqrt', base_batch_size=1024)
param_scheduler = dict(lr=dict(warmup_share=0.1, end=1.8e-4), weight_decay=dict(end=10))
