"""Bootstrap Your Own Latent (Grill et al., 2020, arXiv:2006.07733)."""

from typing import Any

from torch import Tensor

from selfsup.errors import check_choice
from selfsup.models.algorithms.base import Algorithm
from selfsup.models.layers import Teacher
from selfsup.ops.objectives import spread
from selfsup.ops.schedules import ScheduleLike
from selfsup.registry import MODELS
from selfsup.structures import Batch


@MODELS.register_module()
class BYOL(Algorithm):
    """From each of two views, predict the target network's projection of the other.

    Args:
        momentum: The target network's τ, as a number or a schedule.
        target: 'teacher' uses the EMA network. The ablations use the online network,
            with a stop-gradient ('stop_gradient') or without one ('online').
    """

    required_views = ('view1', 'view2')
    against_collapse = 'BYOL needs its predictor, and a teacher with a high momentum. '

    def __init__(
        self,
        backbone: Any,
        neck: Any,
        head: Any,
        momentum: ScheduleLike,
        target: str = 'teacher',
    ) -> None:
        super().__init__(backbone, neck, head)
        check_choice('target', target, ['teacher', 'stop_gradient', 'online'])
        self.target = target
        if target == 'teacher':
            # The paper initialises the target independently. A copy works equally well.
            self.teacher = Teacher(self.online, momentum)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        views = batch['views']['view1'], batch['views']['view2']
        z1, z2 = self.online.each(views)
        if self.target == 'teacher':
            t1, t2 = self.teacher.each(views)
        else:
            t1, t2 = (z if self.target == 'online' else z.detach() for z in (z1, z2))
        return {'loss': self.head(z1, z2, t1, t2), 'spread': spread(z1)}
