# Distil --teacher into a ResNet-18 from scratch, for a GPU and 100,000 images or more.
_base_ = ['./adapt.py']

model = dict(backbone=dict(type='ResNet', depth=18))
trained_blocks = None
views = dict(image=dict(fixed=None))  # A long run needs new crops.

train_dataloader = dict(batch_size=256)
train_cfg = dict(max_epochs=100)
optim_wrapper = dict(param_rules=[dict(max_ndim=1, decay_mult=0)])
auto_scale_lr = dict(base_batch_size=256)
default_hooks = dict(monitor=dict(interval='auto'))
