# BYOL's FCN on Cityscapes, with MoCo's recipe.
_base_ = ['voc_fcn.py']

pipeline = [
    dict(type='RandomScale', factor=(0.5, 2.0)),
    dict(type='torchvision.RandomCrop', size=769, pad_if_needed=True),
    dict(type='torchvision.RandomHorizontalFlip'),
]
test_view = dict(crop=None)
train_cfg = dict(max_steps=90_000)
