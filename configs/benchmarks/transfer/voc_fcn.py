# BYOL's FCN on VOC 2012. The paper tries five learning rates from 1e-3 to 1e-1.
_base_ = ['../_base_/transfer.py']

model = dict(type='FCN')
data = dict(years=(2012,))
pipeline = [
    dict(type='RandomScale', factor=(0.5, 2.0)),
    dict(type='torchvision.RandomCrop', size=513, pad_if_needed=True),
    dict(type='torchvision.RandomHorizontalFlip'),
]
test_view = dict(crop=(513, 513))

train_dataloader = dict(batch_size=16)
train_cfg = dict(max_steps=30_000)
optim_wrapper = dict(
    optimizer=dict(type='SGD', lr=0.01, momentum=0.9, weight_decay=1e-4)
)
auto_scale_lr = dict(rule='linear', base_batch_size=16)
param_scheduler = dict(lr=dict(drops=[0.7, 0.9]))
