# The augmentation that the papers use for linear probes and ResNet fine-tuning.
transforms = [
    dict(type='RandomResizedCrop', scale=(0.08, 1.0)),
    dict(type='RandomFlip'),
]
head = dict(type='LinearHead', init_std=0.01)
schedule = dict(end=0)
param_rules = []
weight_decay = 0.0
