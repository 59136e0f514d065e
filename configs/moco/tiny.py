# MoCo v2 for 32 px images. It learns in minutes on a CPU.
_base_ = ['../_base_/small_images.py', '../_base_/tiny.py', '../_base_/runtime.py']

model = dict(
    type='MoCo',
    neck=dict(type='MLPNeck', hidden_channels=[512], out_channels=128),
    momentum=0.95,
    queue_size=1024,
    norm_groups=2,
)
preprocess = dict(resize=28, crop=28)  # close to the scale of the training crops
