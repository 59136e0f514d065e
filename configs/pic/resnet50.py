# PIC with ResNet-50 and multi-crop on ImageNet (Cao et al., 2020).
_base_ = ['../_base_/imagenet.py', '../_base_/runtime.py']

_sgd = dict(momentum=0.9, weight_decay=1e-4)
model = dict(
    type='PIC',
    backbone=dict(type='ResNet', depth=50),
    neck=dict(
        type='MLPNeck', hidden_channels=[2048], out_channels=128, hidden_norm=False
    ),
    head=dict(type='PICHead', temperature=0.2, negatives=65536, **_sgd),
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
_large = [dict(type='RandomResizedCrop', size=160, scale=(0.14, 1.0)), *_after_crop]
_small = [dict(type='RandomResizedCrop', size=96, scale=(0.08, 0.14)), *_after_crop]
views = dict(large=dict(transforms=_large), small=dict(transforms=_small, count=3))

train_dataloader = dict(
    batch_size=256,
    sampler=dict(type='SlidingWindowSampler', window=131072, stride=16384),
)
train_cfg = dict(max_epochs=200)
micro_batch = 512  # maximum BN batch size per rank

optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.03, **_sgd))
auto_scale_lr = dict(rule='linear', base_batch_size=256)
param_scheduler = dict(lr=dict(warmup_start=0.01, warmup_share=1 / 40, end=1e-6 / 0.03))
