# A light pyramid head, on crops of images whose short side is about 360 px.
_base_ = ['../_base_/small.py']

model = dict(type='PyramidSegmenter', channels=64)
# No flip, because it changes some labels, such as left and right, or b and d.
pipeline = [
    dict(type='torchvision.RandomShortestSize', min_size=[270, 315, 360, 420, 480]),
    dict(type='torchvision.RandomCrop', size=256, pad_if_needed=True),
    dict(type='ColorJitter', brightness=0.3, contrast=0.3, saturation=0.3),
]
test_view = dict(short_side=360)
