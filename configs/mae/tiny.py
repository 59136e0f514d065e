# MAE with a small ViT at 32 px. It learns in minutes on a CPU.
_base_ = ['../_base_/small_images.py', '../_base_/runtime.py']

model = dict(
    type='MAE',
    backbone=dict(
        type='MaskedViT',
        arch=dict(embed_dims=128, num_layers=3, num_heads=4, feedforward_channels=256),
        img_size=32,
        patch_size=4,
        pool='mean',
        init='mae',
    ),
    head=dict(type='MAEHead', embed_dims=64, num_layers=1, num_heads=2),
    mask_ratio=0.75,
)

_crop = dict(type='RandomResizedCrop', size=32, scale=(0.5, 1.0))
views = dict(image=dict(transforms=[_crop, dict(type='RandomFlip', prob=0.5)]))

train_cfg = dict(max_epochs=5)
optim_wrapper = dict(
    optimizer=dict(type='Muon', lr=6e-3, weight_decay=0.05),
    param_rules=[dict(max_ndim=1, decay_mult=0)],
)
auto_scale_lr = dict(rule='sqrt', base_batch_size=128)
param_scheduler = dict(lr=dict(warmup_epochs=0.2, end=0))
