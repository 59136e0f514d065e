# SimSiam's two views for CIFAR-10: its ImageNet views at 32 px, without blur.
_view = [
    dict(type='RandomResizedCrop', size=32, scale=(0.2, 1.0)),
    dict(
        type='ColorJitter',
        brightness=0.4,
        contrast=0.4,
        saturation=0.4,
        hue=0.1,
        prob=0.8,
    ),
    dict(type='RandomGrayscale', prob=0.2),
    dict(type='RandomFlip', prob=0.5),
]
views = dict(view1=dict(transforms=_view), view2=dict(transforms=_view))
