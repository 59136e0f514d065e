# Shared settings of the `tiny` recipes, tuned on a split of CIFAR-10's training set.
# Crops of 24 px cost about half as much as 32 px crops, so the model learns faster.
_view = [
    dict(type='RandomResizedCrop', size=24, scale=(0.3, 1.0)),
    dict(
        type='ColorJitter',
        brightness=0.4,
        contrast=0.4,
        saturation=0.4,
        hue=0.1,
        prob=0.8,
    ),
    dict(type='RandomGrayscale', prob=0.1),
    dict(type='RandomFlip', prob=0.5),
]
views = dict(view1=dict(transforms=_view), view2=dict(transforms=_view))
model = dict(
    backbone=dict(type='ConvNet', channels=[32, 64, 128, 256], strides=[2, 2, 1, 2])
)
optim_wrapper = dict(optimizer=dict(type='Muon', lr=0.012, weight_decay=0.05))
auto_scale_lr = dict(rule='sqrt', base_batch_size=128)
param_scheduler = dict(lr=dict(warmup_epochs=0.2, end=0))
train_cfg = dict(max_epochs=5)
