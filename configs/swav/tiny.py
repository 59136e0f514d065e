# SwAV for 32 px images. It learns in minutes on a CPU.
_base_ = ['../_base_/small_images.py', '../_base_/tiny.py', '../_base_/runtime.py']

model = dict(
    type='SwAV',
    neck=dict(type='MLPNeck', hidden_channels=[512], out_channels=64),
    num_prototypes=128,
)
preprocess = dict(resize=28, crop=28)  # close to the scale of the training crops
