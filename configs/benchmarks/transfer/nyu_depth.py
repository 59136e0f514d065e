# BYOL's depth estimation on NYU v2, whose frames are 640×480.
_base_ = ['../_base_/transfer.py']

model = dict(type='DepthEstimator', channels=(512, 256, 128, 64))
pipeline = [
    dict(type='RandomScale', factor=(0.5, 0.5)),
    dict(type='torchvision.CenterCrop', size=(228, 304)),
    dict(type='torchvision.RandomHorizontalFlip'),
    dict(type='RandomGrayscale', prob=0.3),
    dict(type='BYOLColorJitter', brightness=0.1255, saturation=0.5, hue=0.2),
]
test_view = dict(crop=(456, 608), scale=0.5)

train_dataloader = dict(batch_size=256)
train_cfg = dict(max_steps=7500)
optim_wrapper = dict(
    optimizer=dict(type='SGD', lr=0.16, momentum=0.9, weight_decay=5e-4)
)
auto_scale_lr = dict(rule='linear', base_batch_size=256)
# The shape of the schedule is our choice.
param_scheduler = dict(lr=dict(warmup_share=0.05, end=0))
