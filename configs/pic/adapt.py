# PIC starting from the --init weights, for 1,000 to 100,000 images.
_base_ = ['../_base_/adapt.py']

model = dict(
    type='PIC',
    neck=dict(type='MLPNeck', hidden_channels=[2048], out_channels=128),
    head=dict(type='PICHead', temperature=0.1, negatives=2048, lr_mult=140),
)
views = dict(_delete_=True, large=_base_.views.view2)
train_dataloader = dict(
    sampler=dict(type='SlidingWindowSampler', window=1024, stride=128)
)
train_cfg = dict(max_epochs=12)  # each epoch sees one view per image
