# BYOL's ImageNet probe. Learning rates scale with batch size, as in the released code.
_base_ = ['../_base_/byol.py']

lr = [0.05, 0.1, 0.2, 0.3, 0.4]
auto_scale_lr = dict(rule='linear', base_batch_size=256)
epochs = 80
max_holdout = 10009
