# detectron2's 1× schedule on COCO, as MoCo and SimSiam use it.
_base_ = ['transfer.py']

pipeline = [
    dict(
        type='torchvision.RandomShortestSize',
        min_size=list(range(640, 801, 32)),
        max_size=1333,
    ),
    dict(type='torchvision.RandomHorizontalFlip'),
]
test_view = dict(short_side=800, max_side=1333)

train_dataloader = dict(batch_size=16)
train_cfg = dict(max_steps=90_000)
optim_wrapper = dict(
    optimizer=dict(type='SGD', lr=0.02, momentum=0.9, weight_decay=1e-4)
)
auto_scale_lr = dict(rule='linear', base_batch_size=16)
param_scheduler = dict(
    lr=dict(warmup_share=1 / 90, warmup_start=0.001, drops=[6 / 9, 8 / 9])
)
