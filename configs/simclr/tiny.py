# SimCLR at 32 px. It learns in minutes on a CPU.
_base_ = ['../_base_/small_images.py', '../_base_/tiny.py']

model = dict(
    type='SimCLR',
    neck=dict(type='MLPNeck', hidden_channels=[512], out_channels=128),
    temperature=0.2,
)
