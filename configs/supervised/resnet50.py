# The standard supervised ResNet-50 on ImageNet: 90 epochs, as in torchvision's v1.
_base_ = ['../_base_/imagenet.py', '../_base_/runtime.py']

model = dict(
    type='Supervised', backbone=dict(type='ResNet', depth=50, zero_init_residual=False)
)

_crop = dict(type='RandomResizedCrop', size=224, scale=(0.08, 1.0))
views = dict(image=dict(transforms=[_crop, dict(type='RandomFlip', prob=0.5)]))

train_dataloader = dict(batch_size=256)
train_cfg = dict(max_epochs=90)

optim_wrapper = dict(
    optimizer=dict(type='SGD', lr=0.1, momentum=0.9, weight_decay=1e-4)
)
auto_scale_lr = dict(rule='linear', base_batch_size=256)
param_scheduler = dict(lr=dict(drops=[1 / 3, 2 / 3]))
