# SimCLR v1 with ResNet-50 on ImageNet, with the defaults of google-research/simclr.
_base_ = ['../_base_/imagenet.py', '../_base_/runtime.py']

model = dict(
    type='SimCLR',
    backbone=dict(type='ResNet', depth=50),
    neck=dict(
        type='MLPNeck',
        hidden_channels=[2048],
        out_channels=128,
        hidden_bias=False,
        out_bias=False,
        out_norm='scale',
        init=0.01,
    ),
    temperature=0.1,
)

_view = [
    dict(
        type='RandomResizedCrop', size=224, scale=(0.08, 1.0), interpolation='bicubic'
    ),
    dict(type='RandomFlip', prob=0.5),
    # The paper's PyTorch colour jitter. The released code uses TensorFlow's.
    dict(
        type='ColorJitter',
        brightness=0.8,
        contrast=0.8,
        saturation=0.8,
        hue=0.2,
        prob=0.8,
    ),
    dict(type='RandomGrayscale', prob=0.2),
    dict(type='BYOLBlur', sigma=(0.1, 2.0), prob=0.5),
]
views = dict(view1=dict(transforms=_view), view2=dict(transforms=_view))
preprocess = dict(interpolation='bicubic', mean=(0, 0, 0), std=(1, 1, 1))

train_dataloader = dict(batch_size=4096)
train_cfg = dict(max_epochs=100)
micro_batch = 512  # maximum BN batch size per rank

optim_wrapper = dict(
    optimizer=dict(type='LARS', lr=0.3, weight_decay=1e-6, lr_in_momentum=True),
    param_rules=[dict(max_ndim=1, decay_mult=0, adapt=False)],
)
auto_scale_lr = dict(rule='linear', base_batch_size=256)
param_scheduler = dict(lr=dict(warmup_epochs=10, end=0))
