# LeJEPA with ResNet-50, and the weight decay that its authors advise for ResNets.
_base_ = ['./vit_s.py']

model = dict(backbone=dict(_delete_=True, type='ResNet', depth=50))
optim_wrapper = dict(optimizer=dict(weight_decay=5e-4))
