# MoCo v2 on CIFAR-10. The paper has no such recipe: this uses SimSiam's CIFAR network,
# views and optimizer, with a queue size and teacher momentum suited to 50,000 images.
_base_ = [
    '../_base_/small_images.py',
    '../_base_/cifar_views.py',
    '../_base_/runtime.py',
]

model = dict(
    type='MoCo',
    backbone=dict(type='ResNet', depth=18, cifar_stem=True, zero_init_residual=False),
    neck=dict(
        type='MLPNeck', hidden_channels=[512], out_channels=128, hidden_norm=False
    ),
    momentum=0.99,
    queue_size=4096,
)
train_dataloader = dict(batch_size=512)
train_cfg = dict(max_epochs=800)

optim_wrapper = dict(
    optimizer=dict(type='SGD', lr=0.03, momentum=0.9, weight_decay=5e-4)
)
auto_scale_lr = dict(rule='linear', base_batch_size=256)
param_scheduler = dict(lr=dict(end=0, by_epoch=True))
