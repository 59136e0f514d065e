# MoCo v3 with ViT-B/16 on ImageNet for 300 epochs, following facebookresearch/moco-v3.
_base_ = [
    '../_base_/imagenet.py',
    '../_base_/solarized_views.py',
    '../_base_/runtime.py',
]

_mlp = dict(type='MLPNeck', hidden_bias=False, out_bias=False, out_norm='plain')
model = dict(
    type='MoCoV3',
    backbone=dict(type='MaskedViT', arch='base', init='mocov3'),
    neck=dict(_mlp, hidden_channels=[4096, 4096], out_channels=256),
    predictor=dict(_mlp, hidden_channels=[4096]),
    momentum=dict(start=0.99, end=1.0),
    temperature=0.2,
)

views = _base_.views
views.view1.transforms[0].interpolation = 'bilinear'
views.view2.transforms[0].interpolation = 'bilinear'

train_dataloader = dict(batch_size=4096)
train_cfg = dict(max_epochs=300)

optim_wrapper = dict(
    optimizer=dict(type='AdamW', lr=1.5e-4, weight_decay=0.1),
    # The random patch embedding stays fixed, which the paper needs for stability.
    param_rules=[
        dict(name='online.backbone.patch_embed', lr_mult=0),
        dict(name='online.backbone.pos_embed', lr_mult=0),
    ],
)
auto_scale_lr = dict(rule='linear', base_batch_size=256)
param_scheduler = dict(lr=dict(warmup_epochs=40, warmup_limit=40 / 300, end=0))
