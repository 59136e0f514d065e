# Distil --teacher into a small network for 32 px images. It learns in minutes on a CPU.
_base_ = ['../_base_/small_images.py', '../_base_/tiny.py', '../_base_/runtime.py']

model = dict(
    type='Distill',
    backbone=dict(channels=[64, 128, 256], strides=[2, 1, 2], dct_stem=True),
    teacher=dict(type='FrozenEncoder', input_size=70),
    patch_weight=0,
)

_crop = dict(type='RandomResizedCrop', size=32, scale=(1.0, 1.0), ratio=(1.0, 1.0))
views = dict(
    _delete_=True,
    image=dict(
        transforms=[
            dict(type='RandomResizedCrop', size=28, scale=(0.6, 1.0)),
            dict(type='RandomFlip', prob=0.5),
        ]
    ),
    # The teacher costs far more than the student, so it sees each image only once.
    teacher=dict(transforms=[_crop], fixed=1),
)
train_cfg = dict(max_epochs=8)
