# Mask R-CNN on COCO with an exported ResNet, for tools/downstream/train_openmmlab.py.
_base_ = ['mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py']

# Train all layers, with SyncBN. The default frozen layers do not suit the scale of
# self-supervised features.
_norm = dict(type='SyncBN', requires_grad=True)
model = dict(
    backbone=dict(
        frozen_stages=-1,
        norm_cfg=_norm,
        norm_eval=False,
        init_cfg=dict(type='Pretrained', checkpoint='THE_EXPORTED_FILE'),
    ),
    neck=dict(norm_cfg=_norm),
)
