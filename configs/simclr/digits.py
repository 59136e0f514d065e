# The quickstart's recipe for handwritten digits. No flips: they would change the digit.
_base_ = ['./tiny.py']

model = dict(backbone=dict(strides=[1, 2, 2, 2]), temperature=0.3)
preprocess = dict(resize=16, crop=16)

_view = [
    dict(type='RandomResizedCrop', size=16, scale=(0.5, 1.0), ratio=(0.6, 1.67)),
    dict(type='GaussianBlur', sigma=(0.1, 1.5), prob=0.5),
    dict(type='ColorJitter', brightness=0.6, contrast=0.6, prob=0.9),
]
views = dict(view1=dict(transforms=_view), view2=dict(transforms=_view))
