# BYOL's Faster R-CNN on VOC 2007. The paper describes the backbone both as fine-tuned
# and as frozen. For the frozen version, set model.frozen=True.
_base_ = ['voc_c4.py']

data = dict(years=(2007,))
pipeline = [
    dict(type='RandomScale', long_side=(480, 1024)),
    dict(type='torchvision.RandomHorizontalFlip'),
]
test_view = dict(short_side=1024, max_side=1024)

# The paper takes 1.5 million asynchronous one-image steps. Here a step has 8 images.
train_dataloader = dict(batch_size=8)
train_cfg = dict(max_steps=187_500)
optim_wrapper = dict(optimizer=dict(lr=1e-3))
auto_scale_lr = dict(base_batch_size=1)
param_scheduler = dict(lr=dict(warmup_share=0.001, drops=[10 / 15, 12 / 15]))
