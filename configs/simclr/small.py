# The most accurate recipe for 10 minutes on 2 CPU cores, for 32 px images. It was tuned
# on a split of CIFAR-10's training set.
_base_ = ['./tiny.py']

model = dict(backbone=dict(channels=[64, 128, 256], strides=[2, 1, 2], dct_stem=True))

# A short run learns more from milder views.
_view = [
    dict(type='RandomResizedCrop', size=24, scale=(0.35, 1.0)),
    dict(
        type='ColorJitter',
        brightness=0.3,
        contrast=0.3,
        saturation=0.3,
        hue=0.05,
        prob=0.8,
    ),
    dict(type='RandomGrayscale', prob=0.1),
    dict(type='RandomFlip', prob=0.5),
]
views = dict(view1=dict(transforms=_view), view2=dict(transforms=_view))

preprocess = dict(resize=32, crop=32)

train_dataloader = dict(batch_size=256)
train_cfg = dict(max_epochs=9)
