"""The prototypes, targets and losses of DINO, iBOT and DINOv2."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsup.errors import check_count, check_flag, check_positive, check_range
from selfsup.models.layers.prototypes import Prototypes
from selfsup.ops.collectives import mean_over_ranks
from selfsup.ops.objectives import cross_view_cross_entropy, sinkhorn
from selfsup.ops.prototype_loss import prototype_cross_entropy
from selfsup.ops.schedules import Progress, ScheduleLike, as_schedule
from selfsup.registry import MODELS


@MODELS.register_module()
class DINOHead(nn.Module):
    """Cross-entropy between the teacher's centred, sharpened scores and the student's.

    Args:
        num_prototypes: K, the number of scores for each crop.
        temperature: The student's temperature.
        teacher_temperature: A number or a schedule.
        center_momentum: The momentum of the running mean of the teacher's scores.
        sinkhorn_rounds: If above 0, Sinkhorn balances the targets instead of centring.
        learn_gain: Whether each prototype has a learned length.
    """

    center: Tensor

    def __init__(
        self,
        in_channels: int,
        num_prototypes: int = 65536,
        temperature: float = 0.1,
        teacher_temperature: ScheduleLike = 0.04,
        center_momentum: float = 0.9,
        sinkhorn_rounds: int = 0,
        learn_gain: bool = False,
    ) -> None:
        super().__init__()
        check_count('num_prototypes', num_prototypes, minimum=2)
        check_positive('temperature', temperature)
        check_range('center_momentum', center_momentum, 0, 1)
        check_count('sinkhorn_rounds', sinkhorn_rounds, minimum=0)
        check_flag('learn_gain', learn_gain)
        self.prototypes = Prototypes(in_channels, num_prototypes, learn_gain)
        self.temperature = temperature
        self.teacher_temperature = as_schedule(
            'teacher_temperature', teacher_temperature
        )
        self.center_momentum, self.sinkhorn_rounds = center_momentum, sinkhorn_rounds
        self.register_buffer('center', torch.zeros(num_prototypes))

    def forward(self, student: Tensor, scores: Tensor, progress: Progress) -> Tensor:
        """Return the mean loss over pairs of different crops.

        Args:
            student: The student's (V, B, D) embeddings of all V crops.
            scores: The teacher's (G, B, K) scores for the first G of those crops.
        """
        tau = self.teacher_temperature(progress)
        if self.sinkhorn_rounds:
            balanced = sinkhorn(scores.flatten(0, 1) / tau, self.sinkhorn_rounds)
            target = balanced.exp().view_as(scores)
        else:
            target = ((scores - self.center) / tau).softmax(-1)
        log_p = (self.prototypes(student) / self.temperature).log_softmax(-1)
        return cross_view_cross_entropy(log_p, target)

    def patch_loss(
        self,
        student: Tensor,
        teacher: Tensor,
        teacher_prototypes: Tensor,
        weights: Tensor,
        progress: Progress,
    ) -> Tensor:
        """Return the weighted sum of the losses of M masked patches.

        Args:
            student, teacher: The (M, D) embeddings of the same patches.
            teacher_prototypes: The teacher's (K, D) prototype vectors.
            weights: The (M,) weights of the patches.
        """
        tau = self.teacher_temperature(progress)
        student = F.normalize(student, dim=1) / self.temperature
        teacher = F.normalize(teacher, dim=1) / tau
        offsets = self.center / tau
        if self.sinkhorn_rounds:
            # Sinkhorn shifts each column by one value, so any row shows those shifts.
            logits = teacher @ teacher_prototypes.T
            offsets = (logits[:1] - sinkhorn(logits, self.sinkhorn_rounds)[:1]).sum(0)
        prototypes = self.prototypes.vectors()
        return prototype_cross_entropy(
            student, prototypes, teacher, teacher_prototypes, offsets, weights
        )

    def move_center(self, sums: Tensor, count: int = 1) -> None:
        """Update the running centre, unless no rank has any scores.

        Args:
            sums: The (K,) sum of the teacher's scores on this rank.
            count: The number of rows in that sum.
        """
        totals = mean_over_ranks(F.pad(sums, (0, 1), value=count))
        mean = torch.where(totals[-1] > 0, totals[:-1] / totals[-1], self.center)
        self.center.lerp_(mean, 1 - self.center_momentum)
