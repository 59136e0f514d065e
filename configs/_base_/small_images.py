# For 32 px recipes. Photographs are downscaled when read, so that a large folder fits
# in memory while the smallest crops still keep their detail.
train_dataloader = dict(
    dataset=dict(type='ImageFolder', root='data/cifar10/train', short_side=96),
    batch_size=128,
    num_workers='auto',
    cache_gb=4,
)
preprocess = dict(
    resize=32, crop=32, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
)
