# A pyramid head on a ViT, for VOC 2012. The papers have no such recipe.
_base_ = ['voc_fcn.py']

model = dict(type='PyramidSegmenter', backbone=dict(drop_path_rate=0.1))
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type='AdamW', lr=1e-4, weight_decay=0.05),
    param_rules=[dict(max_ndim=1, decay_mult=0)],
    layer_decay=0.65,
)
auto_scale_lr = dict(rule='sqrt')
param_scheduler = dict(lr=dict(warmup_share=0.05, end=0, drops=[]))
