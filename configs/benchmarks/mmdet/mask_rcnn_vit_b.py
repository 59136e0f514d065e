# Mask R-CNN on COCO with an exported ViT/16, for tools/downstream/train_openmmlab.py.
_base_ = ['mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py']

custom_imports = dict(imports=['mmpretrain.models'])
_strides = [16, 32, 64]
model = dict(
    backbone=dict(
        _delete_=True,
        type='mmpretrain.VisionTransformer',
        out_type='featmap',
        drop_path_rate=0.1,
        init_cfg=dict(type='Pretrained', checkpoint='THE_EXPORTED_FILE'),
    ),
    neck=dict(
        _delete_=True,
        type='ChannelMapper',
        in_channels=[768],
        out_channels=256,
        num_outs=3,
        norm_cfg=dict(type='GN', num_groups=32),
    ),
    rpn_head=dict(anchor_generator=dict(scales=[2, 4, 8], strides=_strides)),
    roi_head=dict(
        bbox_roi_extractor=dict(featmap_strides=_strides, finest_scale=224),
        mask_roi_extractor=dict(featmap_strides=_strides, finest_scale=224),
    ),
)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type='AdamW', lr=1e-4, weight_decay=0.1)
)
