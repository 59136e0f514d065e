# What every config gets unless it says otherwise.
default_scope = 'selfsup'
randomness = dict(seed=0, deterministic=False)

precision = 'auto'  # bf16 where the hardware has it, else fp16 on a GPU, else fp32
compile = 'auto'  # each block of the backbone, on GPUs
micro_batch = 'auto'  # images per rank in a chunk of the backbone: the most that fit
accumulate = 1  # parts of a batch that the loss sees apart; this changes the maths
fsdp = False  # shard weights, gradients and optimizer state over the ranks
find_unused_parameters = False

auto_scale_lr = dict(rule='none', base_batch_size=256)
param_scheduler = dict()

default_hooks = dict(
    logger=dict(type='LoggerHook', interval=50),
    checkpoint=dict(type='CheckpointHook', interval=1, minutes=5, max_keep_ckpts=2),
    monitor=dict(type='MonitorHook', val_data=None, interval='auto', probe=False),
    collapse=dict(type='CollapseHook'),
    sample_views=dict(type='SampleViewsHook'),
)
custom_hooks = []
visualizer = dict(
    type='Visualizer',
    vis_backends=[dict(type='LocalVisBackend'), dict(type='TensorboardVisBackend')],
)
