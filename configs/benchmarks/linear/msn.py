# MSN's ImageNet probe.
_base_ = ['../_base_/crop_flip.py']

before_norm = True
head = dict(norm='layer_l2')
# MSN's Nesterov SGD applies the learning rate inside the momentum. LARS with
# adapt=False does the same.
optimizer = dict(type='LARS', momentum=0.9, nesterov=True, lr_in_momentum=True)
param_rules = [dict(adapt=False)]
lr = 6.4
auto_scale_lr = dict(rule='linear', base_batch_size=16384)
batch_size = 16384
epochs = 100
