"""Masked Siamese Networks (Assran et al., 2022, arXiv:2204.07141)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from selfsup.errors import UserError, check_range
from selfsup.models.algorithms.base import Algorithm
from selfsup.models.layers import Teacher
from selfsup.ops.objectives import spread
from selfsup.ops.schedules import ScheduleLike
from selfsup.registry import MODELS
from selfsup.structures import Batch, ViewShape
from selfsup.transforms import RandomMask


@MODELS.register_module()
class MSN(Algorithm):
    """Match the prototype assignments of masked views to those of an unmasked view.

    The views are 'target', for the teacher; 'anchor', from which random patches are
    dropped; and 'focal', whose small crops act as masks.

    Args:
        mask_ratio: The fraction of an anchor's patches to drop.
        momentum: The teacher's τ, as a number or a schedule.
    """

    encoder_branch = 'teacher'
    required_views = ('target',)
    optional_views = ('anchor', 'focal')
    against_collapse = (
        'MSN needs model.head.sinkhorn_rounds=3 or a larger me_max_weight. '
    )

    def __init__(
        self,
        backbone: Any,
        neck: Any,
        head: Any,
        mask_ratio: float,
        momentum: ScheduleLike,
    ) -> None:
        super().__init__(backbone, neck, head)
        check_range('mask_ratio', mask_ratio, 0, 0.99)
        if mask_ratio and not self.online.backbone.maskable:
            raise UserError(
                'This backbone cannot drop patches. Use a plain ViT, or set '
                'model.mask_ratio=0.'
            )
        self.mask_ratio = mask_ratio
        self.mask_generators = {'anchor': RandomMask(mask_ratio)} if mask_ratio else {}
        self.teacher = Teacher(self.online, momentum)

    def prepare(self, views: Mapping[str, ViewShape], num_images: int) -> None:
        super().prepare(views, num_images)
        if len(views) < 2:
            raise UserError("MSN needs an 'anchor' or a 'focal' view.")
        if 'anchor' in views and self.mask_ratio:
            grid = self.online.backbone.patch_grid(*views['anchor'][1:])
            RandomMask(self.mask_ratio).count_kept(grid)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        views = batch['views']
        target = self.teacher(views['target'])
        # One forward pass per resolution, so each has its own BN statistics.
        anchors = [
            self.online(views[name], mask_ratio)
            for name, mask_ratio in (('anchor', self.mask_ratio), ('focal', 0.0))
            if name in views
        ]
        losses = self.head(torch.cat(anchors), target, self.progress)
        return {**losses, 'spread': spread(target)}
