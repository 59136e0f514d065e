# BYOL's preset for 40 epochs.
_base_ = ['./resnet50.py']

model = dict(momentum=dict(start=0.97))
optim_wrapper = dict(optimizer=dict(lr=0.45, weight_decay=1e-6))
train_cfg = dict(max_epochs=40)
