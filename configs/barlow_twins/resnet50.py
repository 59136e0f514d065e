# Barlow Twins with ResNet-50 on ImageNet, following facebookresearch/barlowtwins.
_base_ = [
    '../_base_/imagenet.py',
    '../_base_/solarized_views.py',
    '../_base_/runtime.py',
]

model = dict(
    type='BarlowTwins',
    backbone=dict(type='ResNet', depth=50, zero_init_residual=True),
    neck=dict(
        type='MLPNeck',
        hidden_channels=[8192, 8192],
        out_channels=8192,
        hidden_bias=False,
        out_bias=False,
    ),
)

train_dataloader = dict(batch_size=2048)
train_cfg = dict(max_epochs=1000)
micro_batch = 256  # maximum BN batch size per rank: all 2048 on 8 GPUs

# The released code's gradients are the true ones divided by its number of GPUs. These
# factors give the same updates as its run on 16 GPUs, on any number of ranks.
_gpus = 16
optim_wrapper = dict(
    optimizer=dict(type='LARS', lr=0.2, weight_decay=1e-6 * _gpus),
    param_rules=[
        dict(max_ndim=1, decay_mult=0, adapt=False, lr_mult=0.0048 / 0.2 / _gpus)
    ],
)
auto_scale_lr = dict(rule='linear', base_batch_size=256)
param_scheduler = dict(lr=dict(warmup_epochs=10, end=1e-3))
