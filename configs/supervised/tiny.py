# Supervised training for 32 px images. It learns in minutes on a CPU.
_base_ = ['../_base_/small_images.py', '../_base_/tiny.py', '../_base_/runtime.py']

model = dict(type='Supervised')
_crop = dict(type='RandomResizedCrop', size=24, scale=(0.5, 1.0))
views = dict(
    _delete_=True, image=dict(transforms=[_crop, dict(type='RandomFlip', prob=0.5)])
)
preprocess = dict(resize=28, crop=28)  # close to the scale of the training crops
