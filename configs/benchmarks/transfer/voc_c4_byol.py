# BYOL's Faster R-CNN on VOC 2007. Its paper says both fine-tuned and frozen: for the
# second, set model.frozen=True.
_base_ = ['voc_c4.py']

data = dict(years=(2007,))
pipeline = [
    dict(type='RandomScale', long_side=(480, 1024)),
    dict(type='torchvision.RandomHorizontalFlip'),
]
test_view = dict(short_side=1024, max_side=1024)

# Its 1.5 million asynchronous steps of one image each, taken 8 at a time.
train_dataloader = dict(batch_size=8)
train_cfg = dict(max_steps=187_500)
optim_wrapper = dict(optimizer=dict(lr=1e-3))
auto_scale_lr = dict(base_batch_size=1)
param_scheduler = dict(lr=dict(warmup_share=0.001, drops=[10 / 15, 12 / 15]))
