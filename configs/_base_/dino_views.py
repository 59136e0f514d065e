# The views of DINO. iBOT, DINOv2 and LeJEPA change only the crops.
_crop = dict(type='RandomResizedCrop', interpolation='bicubic')
_colour = [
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
_global = [dict(_crop, size=224, scale=(0.4, 1.0)), *_colour]
_local = [dict(_crop, size=96, scale=(0.05, 0.4)), *_colour]
_blur = dict(type='GaussianBlur', sigma=(0.1, 2.0))
views = dict(
    view1=dict(transforms=[*_global, dict(_blur, prob=1.0)]),
    view2=dict(
        transforms=[*_global, dict(_blur, prob=0.1), dict(type='Solarize', prob=0.2)]
    ),
    local=dict(transforms=[*_local, dict(_blur, prob=0.5)], count=8),
)
