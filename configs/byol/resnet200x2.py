# BYOL with a ResNet-200 at 2× width.
_base_ = ['./resnet50.py']

# BYOL's README says that starting residual branches at zero harms large networks.
model = dict(backbone=dict(depth=200, width=2, zero_init_residual=False))
micro_batch = 64  # maximum BN batch size per rank
