# A light depth head, on images whose short side is 192 px.
_base_ = ['../_base_/small.py']

model = dict(type='DepthEstimator', channels=(128, 64, 32))
pipeline = [
    dict(type='torchvision.Resize', size=192),
    dict(type='torchvision.RandomHorizontalFlip'),
]
test_view = dict(short_side=192)
