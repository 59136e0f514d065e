# MoCo v2 at 32 px. It learns in minutes on a CPU.
_base_ = ['../_base_/small_images.py', '../_base_/tiny.py']

model = dict(
    type='MoCo',
    neck=dict(type='MLPNeck', hidden_channels=[512], out_channels=128),
    momentum=0.95,
    queue_size=1024,
    norm_groups=2,
)
