# DINOv2's long recipe with ViT-L/14, which the paper runs on ImageNet-22k or more.
_base_ = ['./vit_l.py']

model = dict(
    backbone=dict(
        arch=dict(
            _delete_=True,
            embed_dims=1024,
            num_layers=24,
            num_heads=16,
            feedforward_channels=2736,
        ),
        patch_size=14,
        drop_path_rate=0.4,
        swiglu=True,
    ),
    neck=dict(out_channels=384),
    patch_neck=dict(_base_.model.neck),
    head=dict(
        num_prototypes=131072,
        sinkhorn_rounds=3,
        teacher_temperature=dict(warmup_share=0.06),
    ),
    momentum=dict(start=0.994),
    koleo_group=32,
)

views = _base_.views
views.local.transforms[0].size = 98

train_dataloader = dict(batch_size=3072)
train_cfg = dict(max_iters=625_000)

optim_wrapper = dict(
    optimizer=dict(lr=2e-4),
    param_rules=[
        *_base_.optim_wrapper.param_rules,
        dict(name='patch_head.prototypes', frozen_epochs=2),
    ],
    layer_decay=1.0,
)
param_scheduler = dict(
    lr=dict(warmup_share=0.16, warmup_limit=0.16, end=3e-3), weight_decay=dict(end=5)
)
