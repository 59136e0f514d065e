# MSN with ViT-B/16 on ImageNet (Assran et al., 2022). The other sizes derive from it.
_base_ = ['../_base_/imagenet.py', '../_base_/runtime.py']

# The released code stretches its schedules to 1.25× the run length. The paper does not
# mention this.
_stretch = 1.25

model = dict(
    type='MSN',
    backbone=dict(type='MaskedViT', arch='base', patch_size=16, drop_path_rate=0.0),
    neck=dict(
        type='MLPNeck',
        hidden_channels=[2048, 2048],
        out_channels=256,
        activation='GELU',
        init=0.02,
    ),
    head=dict(
        type='MSNHead',
        num_prototypes=1024,
        temperature=0.1,
        sharpen=dict(start=0.25, curve='linear', stretch=_stretch),
        sinkhorn_rounds=3,
        me_max_weight=1.0,
        entropy_weight=0.0,
    ),
    mask_ratio=0.3,
    momentum=dict(start=0.996, end=1.0, curve='linear', stretch=_stretch),
)

_after_crop = [
    dict(type='RandomFlip', prob=0.5),
    dict(
        type='ColorJitter',
        brightness=0.4,
        contrast=0.4,
        saturation=0.4,
        hue=0.1,
        prob=0.8,
    ),
    dict(type='RandomGrayscale', prob=0.2),
    dict(type='GaussianBlur', sigma=(0.1, 2.0), prob=0.5),
]
_large = [dict(type='RandomResizedCrop', size=224, scale=(0.3, 1.0)), *_after_crop]
_small = [dict(type='RandomResizedCrop', size=96, scale=(0.05, 0.3)), *_after_crop]
views = dict(
    target=dict(transforms=_large),
    anchor=dict(transforms=_large, count=1),
    focal=dict(transforms=_small, count=10),
)

train_dataloader = dict(batch_size=1024)
train_cfg = dict(max_epochs=600)

optim_wrapper = dict(
    optimizer=dict(type='AdamW', lr=1e-3, weight_decay=0.04, betas=(0.9, 0.999)),
    param_rules=[
        dict(max_ndim=1, decay_mult=0),  # The 3-D CLS and position embeddings decay.
        dict(name='head.prototypes', decay_mult=0, clip=False),
    ],
    max_grad_norm=3.0,
)
# The paper uses one batch size. The scaling rule for other sizes is our choice.
auto_scale_lr = dict(rule='sqrt', base_batch_size=1024)
# Multipliers of the optimizer's values: lr 2e-4 → 1e-3 → 1e-6, and decay 0.04 → 0.4.
param_scheduler = dict(
    lr=dict(warmup_start=0.2, warmup_epochs=15, end=1e-3, stretch=_stretch),
    weight_decay=dict(end=10, stretch=_stretch),
)
