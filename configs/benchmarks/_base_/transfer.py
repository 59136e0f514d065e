# Shared settings of all transfer configs.
data = dict()
train_dataloader = dict(num_workers='auto', cache_gb=4)
compile = False  # Image sizes vary.
find_unused_parameters = True  # A backbone may have layers that only its pooling uses.
default_hooks = dict(
    checkpoint=dict(type='CheckpointHook', interval=None, max_keep_ckpts=1),
    monitor=None,
    collapse=None,
)
