# BYOL with a ResNet-200 at 2× width.
_base_ = ['./resnet50.py']

model = dict(backbone=dict(depth=200, width=2))
micro_batch = 64  # maximum BN batch size per rank
