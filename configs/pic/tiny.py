# PIC at 32 px. It learns in minutes on a CPU.
_base_ = ['../_base_/small_images.py', '../_base_/tiny.py']

model = dict(
    type='PIC',
    neck=dict(type='MLPNeck', hidden_channels=[512], out_channels=64),
    head=dict(type='PICHead', temperature=0.2, negatives=2048, lr_mult=15),
)
views = dict(_delete_=True, large=_base_.views.view1)
train_dataloader = dict(
    sampler=dict(type='SlidingWindowSampler', window=2048, stride=256)
)
