_base_ = ['crop_flip.py']

transforms = [
    dict(
        type='RandomResizedCrop', scale=(0.08, 1.0), interpolation='bicubic', clamp=True
    ),
    dict(type='RandomFlip'),
]
preprocess = dict(interpolation='bicubic')
optimizer = dict(type='SGD', momentum=0.9, nesterov=True)
batch_size = 1024
