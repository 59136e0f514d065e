# MSN starting from the --init weights, for 1,000 to 100,000 images.
_base_ = ['../_base_/adapt.py']

model = dict(
    type='MSN',
    neck=dict(
        type='MLPNeck', hidden_channels=[2048], out_channels=256, activation='GELU'
    ),
    head=dict(type='MSNHead', num_prototypes=512),
    mask_ratio=0.15,
    momentum=dict(start=0.99, end=1.0),
)
views = dict(_delete_=True, target=_base_.views.view1, anchor=_base_.views.view2)
