# BYOL's two views with torchvision's operations, as VICReg and Barlow Twins use them.
_shared = [
    dict(
        type='RandomResizedCrop', size=224, scale=(0.08, 1.0), interpolation='bicubic'
    ),
    dict(type='RandomFlip', prob=0.5),
    dict(
        type='ColorJitter',
        brightness=0.4,
        contrast=0.4,
        saturation=0.2,
        hue=0.1,
        prob=0.8,
    ),
    dict(type='RandomGrayscale', prob=0.2),
]
_blur = dict(type='GaussianBlur', sigma=(0.1, 2.0))
views = dict(
    view1=dict(transforms=[*_shared, dict(_blur, prob=1.0)]),
    view2=dict(
        transforms=[*_shared, dict(_blur, prob=0.1), dict(type='Solarize', prob=0.2)]
    ),
)
