# FCN on Cityscapes with an exported ResNet, for tools/downstream/train_openmmlab.py.
_base_ = ['mmseg::fcn/fcn-d6_r50-d16_4xb2-80k_cityscapes-769x769.py']

# mmseg defaults to ResNetV1c, but exported ResNets lack its three-convolution stem.
model = dict(
    pretrained=None,
    backbone=dict(
        type='ResNet', init_cfg=dict(type='Pretrained', checkpoint='THE_EXPORTED_FILE')
    ),
)
