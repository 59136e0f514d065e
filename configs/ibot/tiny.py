# iBOT with a small ViT for 32 px images. It learns in minutes on a CPU.
_base_ = ['../_base_/small_images.py', '../_base_/tiny.py', '../_base_/runtime.py']

_mlp = dict(type='MLPNeck', out_channels=64, activation='GELU')
model = dict(
    type='IBOT',
    backbone=dict(
        _delete_=True,
        type='MaskedViT',
        arch=dict(embed_dims=128, num_layers=1, num_heads=4, feedforward_channels=256),
        img_size=24,
        patch_size=8,
        pool='mean',
        stem_channels=[64, 128],
        dct_stem=True,
        mask_token=True,
    ),
    # Batch norm speeds up a short run, but the patches' neck cannot have it.
    neck=dict(_mlp, hidden_channels=[512]),
    patch_neck=dict(_mlp, hidden_channels=[128], hidden_norm=False),
    head=dict(
        type='DINOHead',
        num_prototypes=1024,
        teacher_temperature=0.05,
        center_momentum=0.5,
    ),
    momentum=dict(start=0.98, end=1.0),
    mask=dict(type='BlockMask', ratio=(0.1, 0.5), prob=0.5, min_patches=1),
)
optim_wrapper = dict(
    # BN cancels some biases, so their gradients are only rounding noise. A large eps
    # keeps that noise from moving them.
    optimizer=dict(lr=8e-3, eps=1e-4),
    param_rules=[dict(max_ndim=1, decay_mult=0)],
)
preprocess = dict(resize=24, crop=24)
