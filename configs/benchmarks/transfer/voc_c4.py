# Faster R-CNN C4 on VOC 2007 + 2012, as in SimSiam's paper, which tunes the lr.
_base_ = ['../_base_/rcnn.py']

model = dict(
    type='C4Detector',
    rcnn=dict(rpn_pre_nms_top_n_train=12000, rpn_pre_nms_top_n_test=6000),
)
data = dict(years=(2007, 2012), eleven_points=True)
pipeline = [
    dict(
        type='torchvision.RandomShortestSize',
        min_size=list(range(480, 801, 32)),
        max_size=1333,
    ),
    dict(type='torchvision.RandomHorizontalFlip'),
]
train_cfg = dict(max_steps=24_000)
param_scheduler = dict(lr=dict(warmup_share=1 / 240, drops=[18 / 24, 22 / 24]))
