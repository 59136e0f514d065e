# MoCo v3 with its ViT-S/16, which has 12 heads.
_base_ = ['./vit_b.py']

model = dict(
    backbone=dict(
        _delete_=True,
        type='MaskedViT',
        arch=dict(
            embed_dims=384, num_layers=12, num_heads=12, feedforward_channels=1536
        ),
        init='mocov3',
    )
)
