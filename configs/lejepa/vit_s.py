# LeJEPA with ViT-S/16 on ImageNet, with the settings that galilai-group/lejepa advises.
# The batch size, the length and the projector's output width are our choices.
_base_ = ['../_base_/imagenet.py', '../_base_/dino_views.py', '../_base_/runtime.py']

model = dict(
    type='LeJEPA',
    backbone=dict(type='MaskedViT', arch='deit-small', drop_path_rate=0.1),
    neck=dict(type='MLPNeck', hidden_channels=[2048, 2048], out_channels=512),
    sigreg_weight=0.05,
)

views = _base_.views
views.view1.transforms[0].scale = views.view2.transforms[0].scale = (0.3, 1.0)
views.local.transforms[0].update(size=98, scale=(0.05, 0.3))
views.local.count = 6
preprocess = dict(interpolation='bicubic')

train_dataloader = dict(batch_size=512)
train_cfg = dict(max_epochs=100)

optim_wrapper = dict(optimizer=dict(type='AdamW', lr=5e-4, weight_decay=0.05))
auto_scale_lr = dict(rule='sqrt', base_batch_size=512)
param_scheduler = dict(lr=dict(warmup_epochs=1, warmup_start=0.01, end=1e-3))
