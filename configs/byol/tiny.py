# BYOL at 32 px. It learns in minutes on a CPU.
_base_ = ['../_base_/small_images.py', '../_base_/tiny.py']

_mlp = dict(type='MLPNeck', hidden_channels=[512], out_bias=False)
model = dict(
    type='BYOL',
    neck=dict(_mlp, out_channels=128),
    head=dict(type='BYOLHead', predictor=_mlp),
    momentum=dict(start=0.95, end=1.0),
)
