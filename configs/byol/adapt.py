# BYOL starting from the --init weights, for 1,000 to 100,000 images.
_base_ = ['../_base_/adapt.py']

_mlp = dict(type='MLPNeck', hidden_channels=[2048], out_bias=False)
model = dict(
    type='BYOL',
    neck=dict(_mlp, out_channels=256, out_norm='plain'),
    head=dict(type='BYOLHead', predictor=_mlp),
    momentum=dict(start=0.99, end=1.0),
)
