# BYOL with a ResNet-50 of 4 times the width.
_base_ = ['./resnet50.py']

model = dict(backbone=dict(depth=50, width=4))
micro_batch = 128  # the most images that BN sees on each rank
