# Distil --teacher into the pretrained --init weights, for 1,000 to 100,000 images.
_base_ = ['../_base_/imagenet.py', '../_base_/runtime.py']

model = dict(type='Distill', teacher=dict(type='FrozenEncoder', input_size='auto'))
trained_blocks = 0.5
preprocess = dict(_delete_=True)  # Keep the preprocessing stored with the weights.

_view = [
    dict(type='RandomResizedCrop', size=224, scale=(0.3, 1.0)),
    dict(type='RandomFlip', prob=0.5),
    dict(type='ColorJitter', brightness=0.3, contrast=0.3, saturation=0.2, prob=0.8),
]
# On a CPU, the teacher then runs only once for each crop.
views = dict(image=dict(transforms=_view, fixed=3))

train_dataloader = dict(batch_size=32)
train_cfg = dict(max_epochs=6)
optim_wrapper = dict(
    optimizer=dict(type='AdamW', lr=2e-3, weight_decay=0.04),
    param_rules=[
        dict(max_ndim=1, decay_mult=0),
        dict(name='online.backbone', lr_mult=20, lr_by_rms=True),
    ],
    max_grad_norm=3.0,
)
auto_scale_lr = dict(rule='sqrt', base_batch_size=32)
param_scheduler = dict(lr=dict(warmup_share=0.1, end=0))

default_hooks = dict(
    monitor=dict(interval=20),
    blend=dict(type='BlendHook', fractions=(0, 1), use_outlook=False),
)
