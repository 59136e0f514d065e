# BYOL's 1000-epoch recipe for a batch of 512.
_base_ = ['./resnet50.py']

model = dict(momentum=dict(start=0.9995))
optim_wrapper = dict(optimizer=dict(lr=0.4))
train_dataloader = dict(batch_size=512)
