# Runtime defaults. Any config can override them.
runner_type = 'selfsup.SelfSupRunner'  # for MMEngine's RUNNERS.build(cfg)
randomness = dict(seed=0, deterministic=False)

precision = 'auto'  # bf16 if the hardware supports it, else fp16 on a GPU, else fp32
compile = 'auto'  # on GPUs, compile each block of the backbone
micro_batch = 'auto'  # backbone chunk size per rank; 'auto' is the largest that fits
accumulate = 1  # parts per batch, each with its own loss; this changes the maths
fsdp = False  # shard weights, gradients and optimizer state over the ranks
find_unused_parameters = False

# docs/configs.md lists the hooks' options. None turns a hook off.
default_hooks = dict(
    logger=dict(type='LoggerHook'),
    checkpoint=dict(type='CheckpointHook'),
    monitor=dict(type='MonitorHook'),
    collapse=dict(type='CollapseHook'),
    sample_views=dict(type='SampleViewsHook'),
)
custom_hooks = []
visualizer = dict(
    type='Visualizer',
    vis_backends=[dict(type='LocalVisBackend'), dict(type='TensorboardVisBackend')],
)
