# Faster R-CNN with a light pyramid, at 256 px. Raise the sizes for small objects.
_base_ = ['../_base_/small.py']

model = dict(
    type='PyramidDetector',
    strides=(8, 16, 32),
    channels=96,
    anchor_scale=4,
    hidden=512,
    rcnn=dict(
        rpn_pre_nms_top_n_train=300,
        rpn_post_nms_top_n_train=300,
        rpn_pre_nms_top_n_test=300,
        rpn_post_nms_top_n_test=300,
        box_batch_size_per_image=96,
    ),
)
# No flip, because it changes some labels, such as left and right, or b and d.
pipeline = [
    dict(
        type='torchvision.RandomShortestSize',
        min_size=[208, 224, 240, 256],
        max_size=448,
    ),
]
test_view = dict(short_side=256, max_side=448)
