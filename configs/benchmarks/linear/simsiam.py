# SimSiam's ImageNet probe, with the released code's lr. The paper uses 0.02.
_base_ = ['../_base_/crop_flip.py']

optimizer = dict(type='LARS', momentum=0.9, trust=0.001)
lr = 0.1
auto_scale_lr = dict(rule='linear', base_batch_size=256)
schedule = dict(by_epoch=True)
batch_size = 4096
epochs = 90
