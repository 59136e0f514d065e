# SimCLR v1 on CIFAR-10, following google-research/simclr's command. It has SimSiam's
# views, and normalises the images, which that code does not.
_base_ = [
    '../_base_/small_images.py',
    '../_base_/cifar_views.py',
    '../_base_/runtime.py',
]

model = dict(
    type='SimCLR',
    backbone=dict(type='ResNet', depth=18, cifar_stem=True),
    neck=dict(
        type='MLPNeck',
        hidden_channels=[512],
        out_channels=128,
        hidden_bias=False,
        out_bias=False,
        out_norm='scale',
        init=0.01,
    ),
    temperature=0.5,
)
train_dataloader = dict(batch_size=512)
train_cfg = dict(max_epochs=1000)

optim_wrapper = dict(
    optimizer=dict(type='LARS', lr=1.0, weight_decay=1e-6, lr_in_momentum=True),
    param_rules=[dict(max_ndim=1, decay_mult=0, adapt=False)],
)
auto_scale_lr = dict(rule='linear', base_batch_size=256)
param_scheduler = dict(lr=dict(warmup_epochs=10, end=0))
