# SimCLR starting from the --init weights, for 1,000 to 100,000 images.
_base_ = ['../_base_/adapt.py']

model = dict(
    type='SimCLR',
    neck=dict(type='MLPNeck', hidden_channels=[2048], out_channels=128),
    temperature=0.2,
)
