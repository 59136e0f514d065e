# Shared settings of the `adapt` recipes. The backbone comes from --init.
_base_ = ['./imagenet.py', './moco_views.py', './runtime.py']

# Re-estimating BN statistics on augmented views would undo much of the pretraining.
norm_eval = True
preprocess = dict(_delete_=True)  # Keep the preprocessing stored with the weights.

_crop, *_after_crop = _base_.views.view1.transforms
_view = [dict(_crop, scale=(0.6, 1.0)), *_after_crop]
views = dict(view1=dict(transforms=_view), view2=dict(transforms=_view))

train_dataloader = dict(batch_size=128)
train_cfg = dict(max_epochs=20)

optim_wrapper = dict(
    optimizer=dict(type='AdamW', lr=2e-3, weight_decay=0.04),
    param_rules=[
        dict(max_ndim=1, decay_mult=0),
        # The backbone is frozen at first, while the new heads give noisy gradients. A
        # ResNet trains well at ten times this rate, but DINOv2 then loses ten points.
        dict(name='online.backbone', lr_mult=0.01, frozen_epochs=2),
    ],
    max_grad_norm=3.0,
)
auto_scale_lr = dict(rule='sqrt', base_batch_size=128)
param_scheduler = dict(lr=dict(warmup_epochs=1, end=0))
