"""The benchmark jobs for lightly."""

from collections.abc import Callable
from functools import partial

import torch
from lightly import transforms
from lightly.data import LightlyDataset
from torch import Tensor
from torch.utils.data import DataLoader

from contestants.lightly_methods import METHODS
from contestants.loop import DEVICE, endless_loader, time_training
from contestants.trial import Result, Stopwatch, Trial


def _transform(recipe: str) -> Callable:
    if recipe.endswith('cifar'):  # SimSiam's CIFAR views, which our BYOL uses too
        return transforms.SimSiamTransform(input_size=32, gaussian_blur=0)
    by_method = dict(
        msn=transforms.MSNTransform,
        byol=transforms.BYOLTransform,
        simsiam=transforms.SimSiamTransform,
        vicreg=transforms.VICRegTransform,
        barlow_twins=transforms.BYOLTransform,
        mocov3=transforms.BYOLTransform,
        swav=transforms.SwaVTransform,
        lejepa=transforms.DINOTransform,
        ibot=transforms.IBOTTransform,
        dinov2=partial(transforms.DINOTransform, n_local_views=8),
    )
    return by_method[recipe.split('/')[0]]()


def _loader(trial: Trial) -> DataLoader:
    dataset = LightlyDataset(trial.data, transform=_transform(trial.recipe))
    return endless_loader(dataset, trial)


def views(trial: Trial) -> Result:
    """Time loading and augmenting images, without a model."""
    return Stopwatch(trial).time(_loader(trial))


def train(trial: Trial) -> Result:
    """Time the training steps of the recipe's method."""
    model = METHODS[trial.recipe.split('/')[0]](trial.recipe).to(
        DEVICE, memory_format=torch.channels_last
    )

    def loss(batch: list) -> Tensor:
        return model([crop.to(DEVICE, non_blocking=True) for crop in batch[0]])

    return time_training(trial, _loader(trial), loss, model.optimizer())
