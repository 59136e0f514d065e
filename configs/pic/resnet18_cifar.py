# PIC on CIFAR-10. The paper has no such recipe: this is its single-crop recipe, with
# SimSiam's CIFAR network, view and weight decay. The sliding window is reduced to suit
# the dataset size.
_base_ = [
    '../_base_/small_images.py',
    '../_base_/cifar_views.py',
    '../_base_/runtime.py',
]

_sgd = dict(momentum=0.9, weight_decay=5e-4)
model = dict(
    type='PIC',
    backbone=dict(type='ResNet', depth=18, cifar_stem=True),
    neck=dict(
        type='MLPNeck', hidden_channels=[512], out_channels=128, hidden_norm=False
    ),
    head=dict(type='PICHead', temperature=0.2, negatives=4096, **_sgd),
)
views = dict(_delete_=True, large=_base_.views.view1)
train_dataloader = dict(batch_size=256, sampler=dict(type='SlidingWindowSampler'))
train_cfg = dict(max_epochs=800)

optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.03, **_sgd))
auto_scale_lr = dict(rule='linear', base_batch_size=256)
param_scheduler = dict(lr=dict(warmup_start=0.01, warmup_share=1 / 40, end=1e-6 / 0.03))
