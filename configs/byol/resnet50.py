# BYOL with ResNet-50 on ImageNet for 1000 epochs (Grill et al., 2020).
_base_ = ['../_base_/imagenet.py', '../_base_/runtime.py']

_mlp = dict(type='MLPNeck', hidden_channels=[4096], out_bias=False, init='fan_in')
model = dict(
    type='BYOL',
    # The released code initialises residual branches to zero; the paper does not.
    backbone=dict(type='ResNet', depth=50, zero_init_residual=True, init='fan_in'),
    neck=dict(_mlp, out_channels=256),
    head=dict(type='BYOLHead', predictor=_mlp),
    momentum=dict(start=0.996, end=1.0),
)

_shared = [
    dict(
        type='RandomResizedCrop',
        size=224,
        scale=(0.08, 1.0),
        interpolation='bicubic',
        clamp=True,
    ),
    dict(type='RandomFlip', prob=0.5),
    dict(
        type='BYOLColorJitter',
        brightness=0.4,
        contrast=0.4,
        saturation=0.2,
        hue=0.1,
        prob=0.8,
    ),
    dict(type='RandomGrayscale', prob=0.2),
]
_blur = dict(type='BYOLBlur', sigma=(0.1, 2.0))
views = dict(
    view1=dict(transforms=[*_shared, dict(_blur, prob=1.0)]),
    view2=dict(
        transforms=[*_shared, dict(_blur, prob=0.1), dict(type='Solarize', prob=0.2)]
    ),
)
preprocess = dict(interpolation='bicubic')

train_dataloader = dict(batch_size=4096)
train_cfg = dict(max_epochs=1000)
micro_batch = 512  # maximum BN batch size per rank: all 4096 on 8 GPUs

optim_wrapper = dict(
    optimizer=dict(type='LARS', lr=0.2, momentum=0.9, weight_decay=1.5e-6),
    param_rules=[dict(max_ndim=1, decay_mult=0, adapt=False)],
)
auto_scale_lr = dict(rule='linear', base_batch_size=256)
param_scheduler = dict(lr=dict(warmup_epochs=10, end=0))
