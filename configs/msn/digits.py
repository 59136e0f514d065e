# The quickstart's recipe for handwritten digits, which a mirror or a tight crop turns
# into other digits.
_base_ = ['./tiny.py']

model = dict(backbone=dict(img_size=16, patch_size=8, stem_channels=[32, 64, 128, 128]))
preprocess = dict(resize=16, crop=16)

_crop = dict(type='RandomResizedCrop', size=16, scale=(0.5, 1.0), ratio=(0.6, 1.67))
_blur = dict(type='GaussianBlur', sigma=(0.1, 1.5), prob=0.5)
_jitter = dict(type='ColorJitter', brightness=0.6, contrast=0.6, prob=0.9)
views = dict(
    target=dict(transforms=[_crop, _blur, _jitter]),
    anchor=dict(transforms=[_crop, _blur, _jitter]),
    focal=dict(transforms=[_crop, _jitter], count=1),
)
