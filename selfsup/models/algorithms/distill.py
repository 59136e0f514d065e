"""Feature distillation from a frozen teacher."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsup.errors import UserError, check_range
from selfsup.models.algorithms.base import Algorithm
from selfsup.models.branch import Branch
from selfsup.ops.collectives import mean_over_ranks
from selfsup.registry import MODELS
from selfsup.structures import Batch, View, ViewShape


@MODELS.register_module()
class Distill(Algorithm):
    """Predict a frozen teacher's pooled and patch features from the student's.

    Each prediction is linear, and its loss is 1 − cosine to the teacher's feature minus
    the batch mean. Without the centring, most of the loss would be about that mean.

    Both networks get the 'image' view, unless there is also a 'teacher' view.

    Args:
        teacher: The config of a `FrozenEncoder`.
        patch_weight: The weight of the patch loss, for which the student's last feature
            map is resized to the teacher's.
    """

    required_views = ('image',)
    optional_views = ('teacher',)
    needs_augmentation = False

    def __init__(self, backbone: Any, teacher: Any, patch_weight: float = 1.0) -> None:
        if isinstance(teacher, Mapping) and teacher.get('weights') is None:
            raise UserError(
                'Distillation needs a teacher. Pass --teacher with its weights, such '
                'as hf:facebook/dinov2-small.'
            )
        check_range('patch_weight', patch_weight, 0, math.inf)
        super().__init__(backbone)
        self.teacher, self.patch_weight = MODELS.build(teacher), patch_weight
        self.online.neck = _predictor(self.embed_channels, self.teacher.out_channels)

    def prepare(self, views: Mapping[str, ViewShape], num_images: int) -> None:
        super().prepare(views, num_images)
        if not self.patch_weight:
            return
        if 'teacher' in views:
            raise UserError(
                'Patches cannot be matched between different views. Remove '
                'views.teacher, or set model.patch_weight=0.'
            )
        ours, theirs = (
            _last_map_shape(each, self.online, views['image'])
            for each in (self.online, self.teacher)
        )
        self.patch_neck = _predictor(ours[0], theirs[0])
        self._grid, self._teacher_grid = ours[1:], theirs[1:]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        view = batch['views']['image']
        teacher_view = batch['views'].get('teacher', view)
        if not self.patch_weight:
            target = self.teacher.extract(teacher_view, 'pooled').pooled
            return {'loss': _centred_cosine_loss(self.online(view), target)}
        student = self.online.extract(view, 'pooled', 'patches')
        teacher = self.teacher.extract(teacher_view, 'pooled', 'patches')
        pooled = _centred_cosine_loss(
            self.online.project(student.pooled), teacher.pooled
        )
        rows = self.online.project(student.patches.flatten(0, 1), self.patch_neck)
        maps = rows.unflatten(0, (-1, *self._grid)).movedim(3, 1)
        resized = F.interpolate(maps, self._teacher_grid, mode='bilinear')
        patches = _centred_cosine_loss(
            resized.movedim(1, 3).flatten(0, 2), teacher.patches.flatten(0, 1)
        )
        loss = pooled + self.patch_weight * patches
        return {'loss': loss, 'pooled_loss': pooled, 'patch_loss': patches}


def _predictor(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.BatchNorm1d(in_channels), nn.Linear(in_channels, out_channels)
    )


def _centred_cosine_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """Return the mean of 1 − cosine between (N, D) predictions and centred targets."""
    centred = target - mean_over_ranks(target.mean(0))
    return 1 - F.cosine_similarity(predicted, centred, dim=1).mean()


@torch.no_grad()
def _last_map_shape(branch: Branch, student: Branch, view: ViewShape) -> torch.Size:
    """Return the (C, H, W) of a branch's last feature map for the student's view."""
    channels = student.backbone.in_channels or 3
    blank = next(student.parameters()).new_zeros(1, 1, channels, *view[1:])
    try:
        with branch.backbone.evaluating():
            maps = branch.extract(View(blank, torch.zeros(1, 1).long()), 'maps').maps
    except UserError as error:
        raise UserError(f'{error} Or set model.patch_weight=0.') from error
    return maps[max(maps)].shape[1:]
