"""MoCo, version 3 (Chen, Xie and He, 2021, arXiv:2104.02057)."""

from typing import Any

from torch import Tensor

from selfsup.errors import check_positive
from selfsup.models.algorithms.base import Algorithm
from selfsup.models.heads.predictor import build_predictor
from selfsup.models.layers import Teacher
from selfsup.ops.objectives import info_nce, spread
from selfsup.ops.schedules import ScheduleLike
from selfsup.registry import MODELS
from selfsup.structures import Batch


@MODELS.register_module()
class MoCoV3(Algorithm):
    """Match each view's query to the other view's key, among the global batch's keys.

    Args:
        predictor: The neck that turns a projection into a query.
        momentum: The key encoder's EMA momentum, as a number or a schedule.
    """

    required_views = ('view1', 'view2')

    def __init__(
        self,
        backbone: Any,
        neck: Any,
        predictor: Any,
        momentum: ScheduleLike,
        temperature: float = 0.2,
    ) -> None:
        super().__init__(backbone, neck)
        check_positive('temperature', temperature)
        self.temperature = temperature
        self.predictor = build_predictor(predictor, self.embed_channels)
        self.teacher = Teacher(self.online, momentum)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        views, tau = (
            (batch['views']['view1'], batch['views']['view2']),
            self.temperature,
        )
        z1, z2 = self.online.each(views)
        q1, q2 = (self.online.project(z, self.predictor) for z in (z1, z2))
        k1, k2 = self.teacher.each(views)
        loss = 2 * tau * (info_nce(q1, k2, tau) + info_nce(q2, k1, tau))
        return {'loss': loss, 'spread': spread(z1)}
