# SwAV with ResNet-50 on ImageNet for 800 epochs, following facebookresearch/swav.
_base_ = ['../_base_/imagenet.py', '../_base_/runtime.py']

model = dict(
    type='SwAV',
    backbone=dict(type='ResNet', depth=50, zero_init_residual=False),
    neck=dict(type='MLPNeck', hidden_channels=[2048], out_channels=128),
    num_prototypes=3000,
)

_after_crop = [
    dict(type='RandomFlip', prob=0.5),
    dict(
        type='ColorJitter',
        brightness=0.8,
        contrast=0.8,
        saturation=0.8,
        hue=0.2,
        prob=0.8,
    ),
    dict(type='RandomGrayscale', prob=0.2),
    dict(type='GaussianBlur', sigma=(0.1, 2.0), prob=0.5),
]
_global = [dict(type='RandomResizedCrop', size=224, scale=(0.14, 1.0)), *_after_crop]
_local = [dict(type='RandomResizedCrop', size=96, scale=(0.05, 0.14)), *_after_crop]
views = dict(
    view1=dict(transforms=_global),
    view2=dict(transforms=_global),
    local=dict(transforms=_local, count=6),
)

train_dataloader = dict(batch_size=4096)
train_cfg = dict(max_epochs=800)
micro_batch = 64  # maximum BN batch size per rank: 512 on 8 GPUs, as released

optim_wrapper = dict(
    optimizer=dict(type='LARS', lr=0.3, weight_decay=1e-6),
    param_rules=[dict(name='prototypes', frozen_epochs=1)],
)
auto_scale_lr = dict(rule='linear', base_batch_size=256)
param_scheduler = dict(lr=dict(warmup_start=1 / 16, warmup_epochs=10, end=1e-3))
