# BYOL with a ResNet-200 of 2 times the width.
_base_ = ['./resnet50.py']

model = dict(backbone=dict(depth=200, width=2))
micro_batch = 64  # the most images that BN sees on each rank
