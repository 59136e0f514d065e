# MSN's ImageNet fine-tuning of ViT-B/16. The lr scaling rule is our choice.
optimizer = dict(type='AdamW')
lr = 0.002
auto_scale_lr = dict(rule='sqrt', base_batch_size=1024)
schedule = dict(warmup_epochs=5, end=0)
weight_decay = 0.05  # the usual value; the paper gives none
param_rules = [dict(max_ndim=1, decay_mult=0)]
layer_decay = 0.65
batch_size = 1024
epochs = 100

drop_path_rate = 0.2
head = dict(type='LinearHead', label_smoothing=0.1)
transforms = [
    dict(type='RandomResizedCrop', scale=(0.08, 1.0), interpolation='bicubic'),
    dict(type='RandomFlip'),
    dict(
        type='mmpretrain.RandAugment',
        policies='timm_increasing',
        num_policies=2,
        magnitude_level=9,
        magnitude_std=0.5,
        hparams=dict(pad_val=[104, 116, 124], interpolation='bicubic'),  # BGR mean
    ),
]
batch_augments = [dict(type='Mixup', alpha=0.8), dict(type='CutMix', alpha=1.0)]
keep_best = False  # The paper scores the last epoch.
probe_first = False
