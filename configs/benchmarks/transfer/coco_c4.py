# Mask R-CNN C4 on COCO, as in SimSiam's paper.
_base_ = ['../_base_/rcnn.py']

model = dict(
    type='C4Detector',
    masks=True,
    rcnn=dict(rpn_pre_nms_top_n_train=12000, rpn_pre_nms_top_n_test=6000),
)
