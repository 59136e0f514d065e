"""Small data, small runs and comparisons that many tests share."""

import math
import os
import socket
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import cv2
import numpy as np
import torch
from mmengine.hooks import Hook

import selfsup
from selfsup.checkpoints.formats.selfsup import read_checkpoint
from selfsup.checkpoints.work_dir import list_checkpoints
from selfsup.config import load_config
from selfsup.datasets.loader.samples import SampleMaker
from selfsup.datasets.loader.stream import TrainStream
from selfsup.datasets.sources.build import open_dataset
from selfsup.models.algorithms.base import build_algorithm
from selfsup.ops.schedules import RunLength
from selfsup.registry import HOOKS
from selfsup.structures import Mask, View, ViewShape
from selfsup.transforms import MultiView, Preprocess

METHODS = [
    *('byol', 'simsiam', 'pic', 'msn', 'simclr', 'moco', 'dino', 'mae', 'swav', 'ibot'),
    *('mocov3', 'dinov2', 'vicreg', 'barlow_twins', 'lejepa', 'supervised'),
]
# The protocols that report an accuracy, with options that make them quick.
PROTOCOLS = dict(
    knn={},
    logistic=dict(l2=[0.01, 1]),
    lowshot=dict(shots=5, l2=[0.01, 1]),
    linear=dict(epochs=2, lr=[0.1, 1]),
    finetune=dict(epochs=2, lr=[1e-3, 1e-2]),
)
ROOT = Path(__file__).parents[1]
SMALL_VIT = dict(embed_dims=16, num_layers=2, num_heads=2, feedforward_channels=32)
# msn/tiny, made smaller still, with the paper's optimizer. Its default eps would turn
# the rounding noise in gradients that are truly zero (a bias before BN) into steps.
QUICK = {
    'model.backbone.arch': SMALL_VIT,
    'model.backbone.stem_channels': [4, 8, 8],
    'model.neck.hidden_channels': [32],
    'optim_wrapper.optimizer': dict(type='AdamW', lr=2e-3, weight_decay=0.04, eps=1e-3),
    'train_dataloader.num_workers': 0,
    'micro_batch': None,  # Predicting memory would take as long as these runs.
    'visualizer.vis_backends': [dict(type='LocalVisBackend')],
}


def small_options(config):
    """Options that shrink any shipped recipe's networks, and keep its method."""
    model = load_config(config).model
    options = {
        k: v for k, v in QUICK.items() if k.startswith(('train', 'micro', 'vis'))
    }
    if 'neck' in model:
        options |= {'model.neck.hidden_channels': [16], 'model.neck.out_channels': 6}
    if 'patch_neck' in model:
        options['model.patch_neck'] = dict(hidden_channels=[8], out_channels=4)
    if 'predictor' in model:
        options['model.predictor.hidden_channels'] = [8]
    if model.type == 'SwAV':
        options['model.num_prototypes'] = 10
    if model.type == 'LeJEPA':
        options['model.num_directions'] = 8
    if model.type == 'MAE':
        options['model.head'] = dict(embed_dims=8, num_layers=1, num_heads=2)
    if 'predictor' in model.get('head', {}):
        options['model.head.predictor.hidden_channels'] = [8]
    if 'num_prototypes' in model.get('head', {}):
        options['model.head.num_prototypes'] = 10
    if model.type == 'Distill':
        options['model.teacher'] = dict(weights='random:msn/tiny', input_size=32)
    if model.type == 'MoCo':
        options['model.norm_groups'] = 2
    smaller = {
        'MaskedViT': dict(arch=SMALL_VIT),
        'ResNet': dict(depth=10, width=1 / 16),
        'ConvNet': dict(channels=[4, 8], strides=[2, 2]),
    }
    if 'backbone' not in model:
        return options | {'model.backbone': dict(type='MaskedViT', arch=SMALL_VIT)}
    return options | {'model.backbone': smaller[model.backbone.type]}


def build_small(config, options=None, images=50):
    """Build a shipped config's method, shrunk and in float64."""
    cfg = load_config(config, small_options(config) | (options or {})).to_dict()
    method = build_algorithm(cfg['model'])
    views = {
        name: ViewShape(v.get('count', 1), 32, 32) for name, v in cfg['views'].items()
    }
    method.prepare(views, images)
    return method.double()


def picture(seed, height=48, width=64):
    """A smooth colour image with some grain, like a photograph."""
    rng = np.random.default_rng(seed)
    smooth = cv2.resize(rng.uniform(0, 255, (4, 5, 3)), (width, height))
    return (smooth + rng.normal(0, 12, smooth.shape)).clip(0, 255).astype(np.uint8)


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix.lower(), image[..., ::-1])[1].tobytes())
    return path


def stream_of(views, root, seed=0, epochs=1, **options):
    """A `TrainStream` over a folder, for a config's `views`."""
    samples = SampleMaker(open_dataset(root), MultiView(views), Preprocess())
    return TrainStream(samples, seed, RunLength(epochs), **options)


def pooled_from(backbone, images, kept):
    """A backbone's pooled feature when it sees only the (N, K) `kept` patches."""
    hidden = torch.ones(len(images), math.prod(backbone.patch_grid(*images.shape[2:])))
    mask = Mask(hidden.scatter(1, kept, 0).bool(), kept)
    return backbone.extract(images, ['pooled'], mask)['pooled']


def write_classes(root, per_class, seed=0, names=('blue', 'green', 'red'), lean=40):
    """Class folders whose images lean to the colour that names them."""
    for name in names:
        channel = ['red', 'green', 'blue'].index(name)
        for number in range(per_class):
            image = picture([seed, channel, number]) // 2
            image[..., channel] += lean
            save(root / name / f'{number}.png', image)
    return root


def random_view(crops, images, size, dtype=torch.float32):
    pixels = torch.randn(crops, images, 3, size, size, dtype=dtype)
    return View(pixels, torch.randint(2**62, (crops, images)))


def quick_train(data, work_dir, options=None, **arguments):
    """Train msn/tiny with the `QUICK` options."""
    return _train('msn/tiny', data, work_dir, QUICK | (options or {}), **arguments)


def train_small(config, data, work_dir, options=None, **arguments):
    """Train any shipped config with its `small_options`."""
    options = small_options(config) | (options or {})
    return _train(config, data, work_dir, options, **arguments)


def _train(config, data, work_dir, options, **arguments):
    """By default two epochs in fp32: six steps on the 24 images of the fixture."""
    arguments = dict(batch_size=8, epochs=2, precision='fp32') | arguments
    return selfsup.train(
        config, data=data, work_dir=work_dir, cfg_options=options, **arguments
    )


def with_hook(**methods):
    """Options that add a hook made of the given methods."""
    HOOKS.register_module('Probe', force=True, module=type('Probe', (Hook,), methods))
    return {'custom_hooks': [dict(type='Probe')]}


def log_of(work_dir):
    return ''.join(path.read_text() for path in Path(work_dir).glob('*/*[0-9].log'))


def last_checkpoint(work_dir):
    return read_checkpoint(list_checkpoints(Path(work_dir))[-1])


def assert_same_weights(one, other, atol):
    states = (last_checkpoint(work_dir)['state_dict'] for work_dir in (one, other))
    torch.testing.assert_close(*states, atol=atol, rtol=atol)


def run(*command, cwd=None, env=None):
    env = {**os.environ, 'PYTHON': sys.executable, **(env or {})}
    return subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env=env,
        capture_output=True,
        text=True,
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        return str(probe.getsockname()[1])


def _as_rank(rank, ranks, rendezvous, function, arguments):
    torch.set_num_threads(1)
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks))
    torch.distributed.init_process_group(
        'gloo', rendezvous, world_size=ranks, rank=rank
    )
    function(*arguments)
    torch.distributed.barrier()


def import_before_forking():
    """Import once what each forked rank would otherwise import for itself."""
    for module in (
        'selfsup.apis.train',
        'selfsup.apis.evaluate',
        'timm',
        'torch._dynamo',
    ):
        import_module(module)


def on_ranks(ranks, folder, function, *arguments):
    """Call `function` on forked ranks, which saves importing torch in each."""
    import_before_forking()
    rendezvous = folder / 'rendezvous'
    rendezvous.unlink(missing_ok=True)
    job = (ranks, f'file://{rendezvous}', function, arguments)
    torch.multiprocessing.start_processes(_as_rank, job, ranks, start_method='fork')


@torch.no_grad()
def scrambled(network):
    """Give every tensor a say in the output, which a fresh network's zeros deny."""
    for name, value in network.state_dict().items():
        if not value.is_floating_point():
            continue
        if value.ndim > 1:
            value.normal_(0, 0.3 if value.ndim == 3 else value[0].numel() ** -0.5)
        elif name.endswith(('weight', 'running_var', 'lambda1')):
            value.uniform_(0.6, 1.4)
        else:
            value.normal_(0, 0.2)
    return network.eval()


def assert_same_features(actual, expected):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() < 1e-4 * expected.abs().max()
