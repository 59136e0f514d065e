# Shared settings of the `adapt` recipes. The backbone comes from --init.
_base_ = ['./imagenet.py', './runtime.py']

trained_blocks = 1 / 8  # rounded up: 2 of a ViT-B's 12 blocks, or 1 of ResNet-18's 8
# Re-estimating BN statistics on augmented views would undo much of the pretraining.
norm_eval = True
preprocess = dict(_delete_=True)  # Keep the preprocessing stored with the weights.

_view = [
    dict(type='RandomResizedCrop', size=224, scale=(0.3, 1.0)),
    dict(
        type='ColorJitter',
        brightness=0.4,
        contrast=0.4,
        saturation=0.2,
        hue=0.03,
        prob=0.8,
    ),
    dict(type='RandomFlip', prob=0.5),
]
# The second view is from a similar image. Views of one image would teach the network to
# tell apart images that the start rightly puts together.
views = dict(
    view1=dict(transforms=_view, fixed=3),
    view2=dict(transforms=_view, fixed=3, from_neighbour=True),
)
neighbours = dict(k=10, hops=2, whitening=0.3)

train_dataloader = dict(batch_size=64)
train_cfg = dict(max_epochs=6)

optim_wrapper = dict(
    optimizer=dict(type='AdamW', lr=2e-3, weight_decay=0.04),
    param_rules=[
        dict(max_ndim=1, decay_mult=0),
        dict(name='online.backbone', lr_mult=3, lr_by_rms=True),
    ],
    max_grad_norm=3.0,
)
auto_scale_lr = dict(rule='sqrt', base_batch_size=64)
param_scheduler = dict(lr=dict(warmup_share=0.1, end=0))

default_hooks = dict(
    # A validation runs the frozen blocks too, so it costs several epochs.
    monitor=dict(interval=20),
    blend=dict(type='BlendHook'),
)
