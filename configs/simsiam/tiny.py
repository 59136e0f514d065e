# SimSiam for 32 px images. It learns in minutes on a CPU.
_base_ = ['../_base_/small_images.py', '../_base_/tiny.py', '../_base_/runtime.py']

model = dict(
    type='SimSiam',
    neck=dict(
        type='MLPNeck',
        hidden_channels=[512],
        out_channels=256,
        hidden_bias=False,
        out_bias=False,
        out_norm='plain',
    ),
    head=dict(
        type='SimSiamHead',
        predictor=dict(type='MLPNeck', hidden_channels=[512], hidden_bias=False),
    ),
)
optim_wrapper = dict(param_rules=[dict(name='head.predictor', fixed_lr=True)])
preprocess = dict(resize=28, crop=28)  # close to the scale of the training crops
train_cfg = dict(max_epochs=10)
