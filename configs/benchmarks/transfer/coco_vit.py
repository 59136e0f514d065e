# Mask R-CNN with the simple feature pyramid on a ViT. The papers have no such recipe.
_base_ = ['coco_fpn.py']

model = dict(backbone=dict(drop_path_rate=0.1))
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type='AdamW', lr=1e-4, weight_decay=0.1),
    param_rules=[dict(max_ndim=1, decay_mult=0)],
    layer_decay=0.7,
)
auto_scale_lr = dict(rule='sqrt')
