"""Write the loss curves and half-finished runs that later versions must reproduce.

    PYTHONPATH=CHECKOUT python tests/assets/make_stored_runs.py OUT

It uses only documented functions, so CHECKOUT may be any release. `runs_0.1.1` was
written with commit 0225986.
"""

import json
import lzma
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import selfsup

RECIPES = {
    'byol': 'byol/resnet50',
    'simsiam': 'simsiam/resnet50',
    'pic': 'pic/resnet50',
    'msn': 'msn/vit_b',
    'simclr': 'simclr/resnet50',
    'moco': 'moco/resnet50',
    'dino': 'dino/vit_s',
}
HALF, STEPS = 12, 24
_VIT = dict(embed_dims=8, num_layers=2, num_heads=2, feedforward_channels=16)
_CONVNET = dict(type='ConvNet', channels=[4, 8], strides=[2, 2])
_PREDICTOR = {'model.head.predictor.hidden_channels': [8]}
_PROTOTYPES = {'model.head.num_prototypes': 10}
_SMALL_VIT = dict(arch=_VIT, img_size=24, patch_size=8, drop_path_rate=0.2)
_VIEW_SIZES = {
    'pic': dict(large=24, small=16),
    'msn': dict(target=24, anchor=24, focal=16),
    'dino': dict(view1=24, view2=24, local=16),
}
_OPTIONS = {
    'byol': _PREDICTOR,
    'simsiam': _PREDICTOR,
    'msn': _PROTOTYPES | {'model.backbone': _SMALL_VIT},
    # At the paper's rate, so small a run amplifies rounding errors.
    'simclr': {'optim_wrapper.optimizer.lr': 0.003},
    'moco': {'model.norm_groups': 2},
    'dino': _PROTOTYPES | {'model.backbone': _SMALL_VIT},
}


def write_images(folder):
    """Write float images, which unlike 8-bit ones no library rounds in its own way."""
    rng = np.random.default_rng(0)
    for number in range(24):
        coarse = rng.uniform(size=(5, 6, 3)).repeat(8, 0).repeat(8, 1)
        image = 0.8 * coarse + 0.2 * rng.uniform(size=coarse.shape)
        (folder / str(number % 3)).mkdir(parents=True, exist_ok=True)
        np.save(folder / f'{number % 3}/{number}.npy', image.astype(np.float32))
    return folder


def train(method, images, work_dir, resume=False, changes=None):
    """Train a paper's recipe with small networks, and return each step's loss."""
    sizes = _VIEW_SIZES.get(method, dict(view1=24, view2=24))
    options = {
        'model.backbone': _CONVNET,
        'model.neck.hidden_channels': [16],
        'model.neck.out_channels': 6,
        **{f'views.{name}.transforms.0.size': size for name, size in sizes.items()},
        'preprocess': dict(resize=24, crop=24),
        'train_dataloader.num_workers': 0,
        'default_hooks.logger.interval': 1,
        'default_hooks.checkpoint.interval': 4,
        'default_hooks.monitor': None,
        'visualizer.vis_backends': [dict(type='LocalVisBackend')],
        **_OPTIONS.get(method, {}),
        **(changes or {}),
    }
    selfsup.train(
        RECIPES[method],
        data=images,
        work_dir=work_dir,
        batch_size=8,
        epochs=STEPS // 3,
        precision='fp32',
        resume=resume,
        cfg_options=options,
    )
    (log,) = work_dir.glob('*/vis_data/scalars.json')
    rows = map(json.loads, log.read_text().splitlines())
    return [round(row['loss'], 6) for row in rows if 'loss' in row]


def plain_normal_(weight, std, a, b):
    """Replace `trunc_normal_`, which releases of torch draw in different ways."""
    weight.data.copy_(std * torch.randn(weight.shape, dtype=torch.float64))


def main(out):
    torch.nn.init.trunc_normal_ = plain_normal_
    out.mkdir(exist_ok=True)
    curves = {}
    with tempfile.TemporaryDirectory() as scratch:
        images = write_images(Path(scratch, 'images'))
        for method in RECIPES:
            curves[method] = train(method, images, work_dir := Path(scratch, method))
            checkpoint = (work_dir / f'step_{HALF}.pth').read_bytes()
            (out / f'{method}.pth.xz').write_bytes(lzma.compress(checkpoint))
    lines = (f'  "{method}": {curve}' for method, curve in curves.items())
    (out / 'losses.json').write_text('{\n' + ',\n'.join(lines) + '\n}\n')


if __name__ == '__main__':
    main(Path(sys.argv[1]))
