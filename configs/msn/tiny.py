# MSN with a small ViT at 32 px, with both kinds of mask. It learns in minutes on a CPU.
_base_ = ['../_base_/small_images.py', '../_base_/runtime.py']

model = dict(
    type='MSN',
    backbone=dict(
        type='MaskedViT',
        arch=dict(embed_dims=128, num_layers=1, num_heads=4, feedforward_channels=256),
        img_size=32,
        patch_size=8,
        pool='mean',
        stem_channels=[32, 64, 128],
    ),
    neck=dict(
        type='MLPNeck', hidden_channels=[512], out_channels=64, activation='GELU'
    ),
    head=dict(type='MSNHead', num_prototypes=512),
    mask_ratio=0.15,
    momentum=dict(start=0.95, end=1.0, curve='linear', stretch=1.25),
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
]
_large = [dict(type='RandomResizedCrop', size=32, scale=(0.4, 1.0)), *_after_crop]
_small = [dict(type='RandomResizedCrop', size=16, scale=(0.15, 0.5)), *_after_crop]
views = dict(
    target=dict(transforms=_large),
    anchor=dict(transforms=_large, count=1),
    focal=dict(transforms=_small, count=2),
)

train_cfg = dict(max_epochs=6)

optim_wrapper = dict(
    # BN cancels some biases, so their gradients are only rounding noise. A large eps
    # keeps that noise from moving them.
    optimizer=dict(type='Muon', lr=8e-3, weight_decay=0.04, eps=1e-4),
    param_rules=[
        dict(max_ndim=1, decay_mult=0),
        dict(name='head.prototypes', decay_mult=0, clip=False),
    ],
    max_grad_norm=3.0,
)
auto_scale_lr = dict(rule='sqrt', base_batch_size=128)
param_scheduler = dict(lr=dict(warmup_start=0.1, warmup_epochs=0.2, end=0.01))
