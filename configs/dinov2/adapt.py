# DINOv2 starting from the --init weights of a ViT, for 1,000 to 100,000 images. The
# released weights have no heads, so new ones are trained before the backbone moves.
_base_ = ['../_base_/adapt.py']

model = dict(
    type='DINOv2',
    neck=dict(
        type='MLPNeck',
        hidden_channels=[2048],
        out_channels=256,
        activation='GELU',
        hidden_norm=False,
    ),
    head=dict(type='DINOHead', num_prototypes=1024, sinkhorn_rounds=3),
    momentum=dict(start=0.99, end=1.0),
    mask=dict(type='BlockMask', ratio=(0.1, 0.5), prob=0.5),
)
