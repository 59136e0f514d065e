"""Supervised learning on a backbone: linear probing and fine-tuning."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsup.environment import prepare_mmpretrain
from selfsup.errors import check_count, check_range, construct
from selfsup.models.algorithms.base import Algorithm, build_after
from selfsup.models.layers.batch_norm import batch_norms
from selfsup.registry import MODELS
from selfsup.structures import Batch


@MODELS.register_module()
class Classifier(Algorithm):
    """Trains a supervised classifier on the 'image' view.

    Args:
        frozen: Freeze the backbone and keep it in eval mode.
        copies: The number of heads, named `heads.0`, `heads.1`, … They start with the
            same weights and use the same forward pass of a frozen backbone. Give each
            its own learning rate to run a sweep.
        before_norm: Give the heads a frozen backbone's feature before its final norm.
        batch_augments: Configs of mmpretrain's batch augmentations, such as Mixup. Each
            step applies one of them, chosen at random, to the images on each rank.
        bn_momentum: The weight of a new batch in the backbone's BN running statistics.
    """

    required_views = ('image',)
    needs_augmentation = False

    def __init__(
        self,
        backbone: Any,
        head: Any,
        frozen: bool = False,
        copies: int = 1,
        before_norm: bool = False,
        batch_augments: Sequence[Mapping[str, Any]] = (),
        bn_momentum: float | None = None,
    ) -> None:
        super().__init__(backbone, neck=None)
        check_count('copies', copies)
        head = build_after(self.online.backbone, head)
        self.heads = nn.ModuleList(copy.deepcopy(head) for _ in range(copies))
        self.num_classes = head.fc.out_features
        if frozen:
            self.freeze_backbone()
        if before_norm:
            self.online.backbone.skip_final_norm()
        if bn_momentum is not None:
            check_range('bn_momentum', bn_momentum, 0, 1)
            for layer in batch_norms(self.online):
                layer.momentum = bn_momentum
        self.mix = None
        if batch_augments:
            prepare_mmpretrain()
            from mmpretrain.models.utils import RandomBatchAugment  # slow to import

            options = dict(augments=list(batch_augments))
            self.mix = construct(RandomBatchAugment, options, 'batch_augments')

    def before_step(self, index: Tensor) -> None:
        # Start with a cumulative average. Otherwise, after a short run, BN's initial
        # variance of 1 would still dominate the variance of small features.
        for layer in batch_norms(self.heads):
            layer.momentum = max(0.1, 1 / (1 + self.progress.updates))

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        view, target = batch['views']['image'], batch['label']
        if self.mix:
            images, target = self.mix(
                view.images[0], F.one_hot(target, self.num_classes)
            )
            view = view._replace(images=images[None])
        features = self.online(view)
        losses = torch.stack([head.loss(features, target) for head in self.heads])  # type: ignore[operator]
        # A sum, so that each copy gets the gradient that it would get alone.
        return {'loss': losses.sum(), 'lowest': losses.min()}

    def logits(self, features: Tensor) -> Tensor:
        """Return (N, copies, classes) for the backbone's (N, D) features."""
        return torch.stack([head(features) for head in self.heads], dim=1)
