"""The benchmark jobs for mmpretrain, using its own configs.

mmpretrain has no MSN or CIFAR recipes, so those are built from its components, with the
same views and layers as selfsup's.
"""

import tempfile
from pathlib import Path
from typing import Any

import mmpretrain
import torch
from mmengine.config import Config
from mmengine.dataset import default_collate
from mmengine.logging import MessageHub
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmpretrain.datasets import CustomDataset
from mmpretrain.registry import MODELS, OPTIMIZERS
from torch import Tensor, nn
from torch.utils.data import DataLoader

from contestants.loop import DEVICE, endless_loader, time_training, trained_parameters
from contestants.trial import HELD_OUT, RATES, Result, Stopwatch, Trial
from selfsup.environment import prepare_mmpretrain

prepare_mmpretrain()

_CONFIGS = {
    'byol': 'byol/byol_resnet50_16xb256-coslr-200e_in1k.py',
    'simsiam': 'simsiam/simsiam_resnet50_8xb32-coslr-100e_in1k.py',
}


def _config(recipe: str) -> Config:
    folder = Path(mmpretrain.__file__).parent / '.mim/configs'
    return Config.fromfile(folder / _CONFIGS[recipe.split('/')[0]])


def _view(size: int, scale: tuple[float, float], blur: bool) -> list[dict[str, Any]]:
    jitter = dict(
        type='ColorJitter', brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1
    )
    steps = [
        dict(
            type='RandomResizedCrop',
            scale=size,
            crop_ratio_range=scale,
            backend='pillow',
        ),
        dict(type='RandomFlip', prob=0.5),
        dict(type='RandomApply', transforms=[jitter], prob=0.8),
        dict(type='RandomGrayscale', prob=0.2, keep_channels=True),
        dict(
            type='GaussianBlur', magnitude_range=(0.1, 2), magnitude_std='inf', prob=0.5
        ),
    ]
    return steps if blur else steps[:-1]


def _pipeline(recipe: str) -> list[dict[str, Any]]:
    if recipe.startswith('msn'):
        counts = [2, 10]
        crops = [_view(224, (0.3, 1), True), _view(96, (0.05, 0.3), True)]
    elif recipe.endswith('cifar'):
        counts, crops = [2], [_view(32, (0.2, 1), False)]
    else:
        return _config(recipe).train_pipeline
    return [
        dict(type='LoadImageFromFile'),
        dict(type='MultiView', num_views=counts, transforms=crops),
        dict(type='PackInputs'),
    ]


def _loader(trial: Trial) -> DataLoader:
    init_default_scope('mmpretrain')
    dataset = CustomDataset(
        trial.data, with_label=False, pipeline=_pipeline(trial.recipe)
    )
    return endless_loader(dataset, trial, collate_fn=default_collate)


def views(trial: Trial) -> Result:
    """Time loading and augmenting images, without a model."""
    return Stopwatch(trial).time(_loader(trial))


def train(trial: Trial) -> Result:
    """Time the training steps of the recipe's method."""
    loader, cfg = _loader(trial), _config(trial.recipe)
    if trial.recipe.endswith('cifar'):
        cfg.model.backbone.update(type='ResNet_CIFAR', depth=18)
        cfg.model.neck.update(in_channels=512, num_layers=2)
    model = MODELS.build(dict(cfg.model, data_preprocessor=cfg.data_preprocessor))
    model = revert_sync_batchnorm(model).to(DEVICE)  # as its Runner does on one rank
    model = nn.Module.to(model, memory_format=torch.channels_last)
    MessageHub.get_current_instance().update_info('max_iters', 10**6)  # for BYOL's EMA
    options = dict(cfg.optim_wrapper.optimizer, lr=0.01)
    optimizer = OPTIMIZERS.get(options.pop('type'))(
        trained_parameters(model), **options
    )

    def loss(batch: dict) -> Tensor:
        return model(**model.data_preprocessor(batch, True), mode='loss')['loss']

    return time_training(trial, loader, loss, optimizer)


def linear(trial: Trial) -> Result:
    """Time a linear probe sweep: validate each learning rate, then test the best."""
    from mmengine.runner import Runner

    def loader(root: str, training: bool, indices: list[int] | None) -> dict[str, Any]:
        resize = dict(interpolation='bicubic', backend='pillow')
        view = [
            dict(type='ResizeEdge', scale=256, **resize),
            dict(type='CenterCrop', crop_size=224),
        ]
        if training:
            view = [
                dict(type='RandomResizedCrop', scale=224, **resize),
                dict(type='RandomFlip', prob=0.5),
            ]
        pipeline = [dict(type='LoadImageFromFile'), *view, dict(type='PackInputs')]
        return dict(
            dataset=dict(
                type='CustomDataset', data_root=root, pipeline=pipeline, indices=indices
            ),
            sampler=dict(type='DefaultSampler', shuffle=training),
            collate_fn=dict(type='default_collate'),
            batch_size=trial.batch_size,
            num_workers=trial.workers,
        )

    def probe(lr: float, work_dir: str) -> Runner:
        sgd = dict(
            type='SGD', lr=lr * trial.batch_size / 256, momentum=0.9, nesterov=True
        )
        runner = Runner(
            model=dict(
                type='ImageClassifier',
                backbone=dict(type='ResNet', depth=50, frozen_stages=4),
                neck=dict(type='GlobalAveragePooling'),
                head=dict(
                    type='LinearClsHead',
                    num_classes=len(images.CLASSES),
                    in_channels=2048,
                ),
                data_preprocessor=dict(
                    mean=[124, 116, 104], std=[58, 57, 57], to_rgb=True
                ),
            ),
            work_dir=work_dir,
            train_dataloader=loader(trial.data, True, fitted),
            val_dataloader=loader(trial.data, False, held_out),
            test_dataloader=loader(trial.val_data, False, None),
            train_cfg=dict(by_epoch=True, max_epochs=1),
            val_cfg={},
            test_cfg={},
            val_evaluator=dict(type='Accuracy'),
            test_evaluator=dict(type='Accuracy'),
            optim_wrapper=dict(optimizer=sgd),
            default_scope='mmpretrain',
            log_level='ERROR',
        )
        runner.train()
        return runner

    def sweep() -> int:
        # Use autocast directly: MMEngine's AmpOptimWrapper does not support CPUs.
        amp = torch.autocast(DEVICE.type, torch.bfloat16, trial.mixed_precision, False)
        with tempfile.TemporaryDirectory() as work_dir, amp:
            runners = [probe(lr, work_dir) for lr in RATES]
            max(
                runners,
                key=lambda r: r.message_hub.get_scalar('val/accuracy/top1').current(),
            ).test()
        return len(images)

    images = CustomDataset(data_root=trial.data)
    held_out = list(range(0, len(images), round(1 / HELD_OUT)))
    fitted = sorted(set(range(len(images))) - set(held_out))
    return Stopwatch.time_job(sweep)
