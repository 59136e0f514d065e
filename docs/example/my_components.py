"""An algorithm, a neck, a head, a transform and a hook, from outside the package."""

import random

import numpy as np
import torch
from mmengine.hooks import Hook
from torch import Tensor, nn

from selfsup.models.algorithms import Algorithm
from selfsup.ops.collectives import gather_batch
from selfsup.ops.objectives import batch_standardize, spread
from selfsup.registry import HOOKS, MODELS, TRANSFORMS
from selfsup.structures import Batch
from selfsup.transforms import ImageTransform


@MODELS.register_module()
class Twins(Algorithm):
    """Two views go through one network, and the head compares them."""

    required_views = ('view1', 'view2')

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        z1, z2 = (self.online(batch['views'][name]) for name in self.required_views)
        return {'loss': self.head(z1, z2), 'spread': spread(z1)}


@MODELS.register_module()
class GatedNeck(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.out_channels = out_channels  # the head's `in_channels`
        self.layers = nn.Sequential(nn.Linear(in_channels, 2 * out_channels), nn.GLU())

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features)


@MODELS.register_module()
class CorrelationHead(nn.Module):
    """Barlow Twins' loss: the views' cross-correlation should be the identity."""

    def __init__(self, in_channels: int, off_diagonal: float = 0.02) -> None:
        super().__init__()
        self.identity = nn.Buffer(torch.eye(in_channels), persistent=False)
        self.off_diagonal = off_diagonal

    def forward(self, z1: Tensor, z2: Tensor) -> Tensor:
        # A statistic of the batch needs all ranks' rows.
        a, b = (gather_batch(batch_standardize(z)) for z in (z1, z2))
        errors = (a.T @ b / len(a) - self.identity).square()
        return errors.trace() + self.off_diagonal * (errors.sum() - errors.trace())


@TRANSFORMS.register_module()
class Cutout(ImageTransform):
    def __init__(self, size: int, prob: float = 0.5) -> None:
        super().__init__(prob)
        self.size = size

    def apply(self, image: np.ndarray) -> np.ndarray:
        top, left = (random.randint(0, side - self.size) for side in image.shape[:2])
        image = image.copy()
        image[top : top + self.size, left : left + self.size] = 0
        return image


@HOOKS.register_module()
class LowestLossHook(Hook):
    """Reports the lowest loss of the run, also across a resume."""

    lowest = float('inf')

    def after_train_iter(self, runner, batch_idx, data_batch, outputs) -> None:
        self.lowest = min(self.lowest, outputs['loss'])

    def before_save_checkpoint(self, runner, checkpoint) -> None:
        checkpoint['lowest_loss'] = self.lowest

    def after_load_checkpoint(self, runner, checkpoint) -> None:
        self.lowest = checkpoint['lowest_loss']

    def after_train(self, runner) -> None:
        runner.logger.info(f'Lowest loss: {self.lowest:.3f}')
