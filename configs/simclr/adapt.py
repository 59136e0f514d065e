# SimCLR starting from the --init weights, for 1,000 to 100,000 images.
_base_ = ['../_base_/adapt.py']

model = dict(
    type='SimCLR',
    neck=dict(type='MLPNeck', hidden_channels=[2048], out_channels=128),
    temperature=0.2,
)

# SimCLR gains from a higher rate. At this one, BYOL loses accuracy.
optim_wrapper = dict(
    param_rules=[
        dict(max_ndim=1, decay_mult=0),
        dict(name='online.backbone', lr_mult=20, lr_by_rms=True),
    ]
)
