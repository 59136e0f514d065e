"""Self-distillation with no labels (Caron et al., 2021, arXiv:2104.14294)."""

from typing import Any

import torch
from torch import Tensor

from selfsup.models.algorithms.base import Update
from selfsup.models.algorithms.multi_crop import MultiCrop
from selfsup.models.layers import Teacher
from selfsup.ops.objectives import prototypes_used, spread
from selfsup.ops.schedules import ScheduleLike
from selfsup.registry import MODELS
from selfsup.structures import Batch


@MODELS.register_module()
class DINO(MultiCrop):
    """Train every crop to match the teacher's scores for the other global views.

    The global views are 'view1' and 'view2'. Only the student gets the 'local' crops.

    Args:
        momentum: The teacher's τ, as a number or a schedule.
    """

    encoder_branch = 'teacher'
    against_collapse = (
        "DINO needs a teacher_temperature below the student's, and centring. "
    )

    def __init__(
        self, backbone: Any, neck: Any, head: Any, momentum: ScheduleLike
    ) -> None:
        super().__init__(backbone, neck, head)
        self.teacher = Teacher(self.online, momentum)
        self.teacher_prototypes = Teacher(self.head.prototypes, momentum)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        views, by_crop = self.crops_of(batch), (-1, len(batch['index']))
        target = self.teacher(views[0])
        scores = self.teacher_prototypes(target)
        self.pending.append(scores.mean(0))
        crops = torch.cat([self.online(view) for view in views]).unflatten(0, by_crop)
        loss = self.head(crops, scores.unflatten(0, by_crop), self.progress)
        return {
            'loss': loss,
            'spread': spread(target),
            'prototypes_used': prototypes_used(scores - self.head.center),
        }

    def after_update(self, update: Update) -> None:
        self.head.move_center(torch.stack(self.pending).mean(0))
