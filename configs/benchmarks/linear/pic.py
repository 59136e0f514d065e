# PIC's ImageNet probe. The released code leaves BN in train mode; here it is frozen.
_base_ = ['../_base_/crop_flip.py']

optimizer = dict(type='SGD', momentum=0.9)
lr = 30
auto_scale_lr = dict(rule='linear', base_batch_size=256)
schedule = dict(warmup_epochs=5)
batch_size = 256
epochs = 100
