# Mask R-CNN with an FPN on COCO.
_base_ = ['../_base_/rcnn.py']

model = dict(type='PyramidDetector', masks=True)
