custom_imports = dict(imports=['my_components'])  # looked for beside this file too

model = dict(
    type='Twins',
    backbone=dict(type='ResNet', depth=10, width=0.25, cifar_stem=True),
    neck=dict(type='GatedNeck', out_channels=64),
    head=dict(type='CorrelationHead'),
)
_view = [
    dict(type='RandomResizedCrop', size=32, scale=(0.3, 1.0)),
    dict(type='ColorJitter', brightness=0.4, contrast=0.4, hue=0.1, prob=0.8),
    dict(type='Cutout', size=8),
]
views = dict(view1=dict(transforms=_view), view2=dict(transforms=_view))
preprocess = dict(resize=32, crop=32)
custom_hooks = [dict(type='LowestLossHook')]

train_dataloader = dict(batch_size=128, dataset=dict(type='ImageFolder', root='data'))
train_cfg = dict(max_epochs=5)
optim_wrapper = dict(optimizer=dict(type='AdamW', lr=2e-3))
param_scheduler = dict(lr=dict(warmup_epochs=1, end=0))
