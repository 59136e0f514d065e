# PIC with one crop of 224 px.
_base_ = ['./resnet50.py']

_large = _base_.views.large.transforms
_large[0].update(size=224, scale=(0.08, 1.0))
views = dict(large=dict(transforms=_large), small=dict(count=0))
