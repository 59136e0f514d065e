"""mmpretrain's pipelines. It has no MSN, so those views are made of its transforms."""

from typing import Any

from mmengine.dataset import default_collate
from mmengine.registry import init_default_scope
from mmpretrain.datasets import CustomDataset
from torch.utils.data import DataLoader

from contestants.loop import endless_loader
from contestants.trial import Result, Stopwatch, Trial


def _msn_view(size: int, scale: tuple[float, float]) -> list[dict[str, Any]]:
    jitter = dict(
        type='ColorJitter', brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1
    )
    return [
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


def _pipeline(recipe: str) -> list[dict[str, Any]]:
    crops = [_msn_view(224, (0.3, 1.0)), _msn_view(96, (0.05, 0.3))]
    return [
        dict(type='LoadImageFromFile'),
        dict(type='MultiView', num_views=[2, 10], transforms=crops),
        dict(type='PackInputs'),
    ]


def _loader(trial: Trial) -> DataLoader:
    init_default_scope('mmpretrain')
    dataset = CustomDataset(
        trial.data, with_label=False, pipeline=_pipeline(trial.recipe)
    )
    return endless_loader(dataset, trial, collate_fn=default_collate)


def views(trial: Trial) -> Result:
    return Stopwatch(trial).time(_loader(trial))
