# BYOL with a ResNet-50 at 4× width.
_base_ = ['./resnet50.py']

model = dict(backbone=dict(depth=50, width=4))
micro_batch = 128  # maximum BN batch size per rank
