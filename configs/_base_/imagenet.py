train_dataloader = dict(
    dataset=dict(type='ImageFolder', root='data/imagenet/train'),
    num_workers='auto',
    cache_gb=4,
)
preprocess = dict(
    resize=256, crop=224, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
)
