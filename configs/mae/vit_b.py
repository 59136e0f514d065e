# MAE with ViT-B/16 on ImageNet for 800 epochs (He et al., 2022).
_base_ = ['../_base_/imagenet.py', '../_base_/runtime.py']

model = dict(
    type='MAE',
    backbone=dict(type='MaskedViT', arch='base', patch_size=16, init='mae'),
    head=dict(
        type='MAEHead', embed_dims=512, num_layers=8, num_heads=16, norm_pix=True
    ),
    mask_ratio=0.75,
)

_crop = dict(
    type='RandomResizedCrop', size=224, scale=(0.2, 1.0), interpolation='bicubic'
)
views = dict(image=dict(transforms=[_crop, dict(type='RandomFlip', prob=0.5)]))
preprocess = dict(interpolation='bicubic')

train_dataloader = dict(batch_size=4096)
train_cfg = dict(max_epochs=800)

optim_wrapper = dict(
    optimizer=dict(type='AdamW', lr=1.5e-4, weight_decay=0.05, betas=(0.9, 0.95)),
    param_rules=[dict(max_ndim=1, decay_mult=0)],  # The CLS and mask tokens decay.
)
auto_scale_lr = dict(rule='linear', base_batch_size=256)
param_scheduler = dict(lr=dict(warmup_epochs=40, end=0))
