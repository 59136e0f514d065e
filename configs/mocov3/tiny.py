# MoCo v3 for 32 px images. It learns in minutes on a CPU.
_base_ = ['../_base_/small_images.py', '../_base_/tiny.py', '../_base_/runtime.py']

_mlp = dict(type='MLPNeck', hidden_channels=[512], hidden_bias=False, out_bias=False)
model = dict(
    type='MoCoV3',
    neck=dict(_mlp, out_channels=128, out_norm='plain'),
    predictor=_mlp,
    momentum=dict(start=0.9, end=1.0),
)
preprocess = dict(resize=28, crop=28)  # close to the scale of the training crops
