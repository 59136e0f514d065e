"""Transfer runs of a few steps."""

import selfsup
from selfsup.config import load_transfer_config

FEW_BOXES = dict(
    box_batch_size_per_image=16,
    **{
        f'rpn_{when}_nms_top_n_{how}': 40
        for when in ('pre', 'post')
        for how in ('train', 'test')
    },
)


def transfer(config, weights, data, work_dir, steps, options=None, **arguments):
    """Run a shipped config at the images' own size."""
    quick = {
        'train_cfg.max_steps': steps,
        'train_dataloader.num_workers': 0,
        'visualizer.vis_backends': [],
        'pipeline': [dict(type='torchvision.RandomHorizontalFlip')],
        'test_view': dict(_delete_=True),
    }
    if 'Detector' in load_transfer_config(config).model.type:
        quick['model.rcnn'] = FEW_BOXES
    if 'depth' in str(config):
        quick['data.metres_per_unit'] = 0.001
    arguments = dict(batch_size=4, precision='fp32', work_dir=work_dir) | arguments
    return selfsup.transfer(
        config, weights, data=data, cfg_options=quick | (options or {}), **arguments
    )
