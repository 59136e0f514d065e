# PIC for 32 px images. It learns in minutes on a CPU.
_base_ = ['../_base_/small_images.py', '../_base_/tiny.py', '../_base_/runtime.py']

model = dict(
    type='PIC',
    neck=dict(type='MLPNeck', hidden_channels=[512], out_channels=64),
    head=dict(type='PICHead', temperature=0.1, negatives=2048, lr_mult=35),
)
views = dict(_delete_=True, large=_base_.views.view1)
train_dataloader = dict(
    sampler=dict(type='SlidingWindowSampler', window=2048, stride=256)
)
preprocess = dict(resize=28, crop=28)  # close to the scale of the training crops
optim_wrapper = dict(optimizer=dict(lr=0.008))
train_cfg = dict(max_epochs=12)
