# The quickstart's recipe for handwritten digits, which a mirror or a tight crop turns
# into other digits.
_base_ = ['./tiny.py']

_jitter = dict(type='ColorJitter', brightness=0.4, contrast=0.4, prob=0.8)
_large = [dict(type='RandomResizedCrop', size=32, scale=(0.5, 1.0)), _jitter]
_small = [dict(type='RandomResizedCrop', size=16, scale=(0.3, 0.7)), _jitter]
views = dict(
    target=dict(transforms=_large),
    anchor=dict(transforms=_large),
    focal=dict(transforms=_small),
)
