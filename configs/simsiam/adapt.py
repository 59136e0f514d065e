# SimSiam starting from the --init weights, for 1,000 to 100,000 images.
_base_ = ['../_base_/adapt.py']

model = dict(
    type='SimSiam',
    neck=dict(
        type='MLPNeck',
        hidden_channels=[1024],
        out_channels=1024,
        hidden_bias=False,
        out_bias=False,
        out_norm='plain',
    ),
    head=dict(
        type='SimSiamHead',
        predictor=dict(type='MLPNeck', hidden_channels=[512], hidden_bias=False),
    ),
)
