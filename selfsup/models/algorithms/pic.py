"""Parametric Instance Classification (Cao et al., 2020, arXiv:2006.14618)."""

from collections.abc import Iterator, Mapping

import torch
from mmengine.dist import get_world_size
from torch import Tensor

from selfsup.models.algorithms.base import Algorithm, Update
from selfsup.ops.objectives import spread
from selfsup.registry import MODELS
from selfsup.structures import Batch, ViewShape


@MODELS.register_module()
class PIC(Algorithm):
    """Classify each crop as its source image, with one class for each image.

    Only the 'large' crop trains the classifier. The 'small' crops use detached class
    weights. Use it with `SlidingWindowSampler`, which repeats an image before its class
    has been forgotten.
    """

    required_views = ('large',)
    optional_views = ('small',)

    def prepare(self, views: Mapping[str, ViewShape], num_images: int) -> None:
        super().prepare(views, num_images)
        self.head.set_classes(num_images)
        self._crops = sum(view.crops for view in views.values())

    def untraced_bytes(self, images: int) -> int:
        return self.head.bytes_at_most(self._crops * images)

    def describe(self) -> Iterator[str]:
        count = self.head.negatives
        negatives = f'the last {count:,} sampled images' if count else 'all images'
        yield f'Negatives: {negatives}'
        table = self.head.table
        location = 'in host memory' if table.in_host_memory else 'on the device'
        total_bytes = get_world_size() * table.shard.nbytes
        yield (
            f'Table of {table.size:,} classes: {table.shard.nbytes / 1e6:,.1f} MB per '
            f'rank {location}, and {total_bytes / 1e6:,.1f} MB in each checkpoint'
        )

    def before_step(self, index: Tensor) -> None:
        self.head.choose_classes(index)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        views, index = batch['views'], batch['index']
        z = self.online(views['large'])
        loss = self.head(z, index)
        if 'small' in views:
            small = self.online.each(views['small'].crops())
            loss = loss + len(small) * self.head(
                torch.cat(small), index, train_classes=False
            )
            loss = loss / (1 + len(small))
        return {'loss': loss, 'spread': spread(z)}

    def after_update(self, update: Update) -> None:
        self.head.update(update.lr, update.loss_scale)
