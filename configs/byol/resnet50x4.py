# BYOL with a ResNet-50 at 4× width.
_base_ = ['./resnet50.py']

# BYOL's README says that starting residual branches at zero harms large networks.
model = dict(backbone=dict(depth=50, width=4, zero_init_residual=False))
micro_batch = 128  # maximum BN batch size per rank
