# What every config gets unless it says otherwise.
runner_type = 'selfsup.SelfSupRunner'  # for MMEngine's RUNNERS.build(cfg)
randomness = dict(seed=0, deterministic=False)

precision = 'auto'  # bf16 where the hardware has it, else fp16 on a GPU, else fp32
compile = 'auto'  # each block of the backbone, on GPUs
micro_batch = 'auto'  # images per rank in a chunk of the backbone: the most that fit
accumulate = 1  # parts of a batch that each have their own loss; this changes the maths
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
