"""DINO's prototypes, centring and loss."""

import torch
from torch import Tensor, nn

from selfsup.errors import check_count, check_positive, check_range
from selfsup.ops.collectives import mean_over_ranks
from selfsup.ops.objectives import cosine_logits
from selfsup.ops.schedules import Progress, ScheduleLike, as_schedule
from selfsup.registry import MODELS


class Prototypes(nn.Linear):
    """Computes the cosine similarity of the input with each row of the weight.

    This equals a weight-normalised linear layer whose gain is fixed at 1.
    """

    def forward(self, input: Tensor) -> Tensor:
        return cosine_logits(input, self.weight, 1.0)


@MODELS.register_module()
class DINOHead(nn.Module):
    """Cross-entropy between the teacher's centred, sharpened scores and the student's.

    Args:
        num_prototypes: K, the number of scores for each crop.
        temperature: The student's temperature.
        teacher_temperature: A number or a schedule.
        center_momentum: The momentum of the running mean of the teacher's scores.
    """

    center: Tensor

    def __init__(
        self,
        in_channels: int,
        num_prototypes: int = 65536,
        temperature: float = 0.1,
        teacher_temperature: ScheduleLike = 0.04,
        center_momentum: float = 0.9,
    ) -> None:
        super().__init__()
        check_count('num_prototypes', num_prototypes, minimum=2)
        check_positive('temperature', temperature)
        check_range('center_momentum', center_momentum, 0, 1)
        self.prototypes = Prototypes(in_channels, num_prototypes, bias=False)
        self.temperature = temperature
        self.teacher_temperature = as_schedule(
            'teacher_temperature', teacher_temperature
        )
        self.center_momentum = center_momentum
        self.register_buffer('center', torch.zeros(num_prototypes))

    def forward(self, student: Tensor, scores: Tensor, progress: Progress) -> Tensor:
        """Return the mean loss over pairs of different crops.

        Args:
            student: The student's (V, B, D) embeddings of all V crops.
            scores: The teacher's (G, B, K) scores for the first G of those crops.
        """
        teacher_logits = (scores - self.center) / self.teacher_temperature(progress)
        target = teacher_logits.softmax(-1)
        log_p = (self.prototypes(student) / self.temperature).log_softmax(-1)
        # Sum over all pairs of crops, minus those where both networks get the same
        # crop.
        all_pairs = (target.sum(0) * log_p.sum(0)).sum()
        same_crop = (target * log_p[: len(target)]).sum()
        num_pairs = len(target) * (len(student) - 1) * student.shape[1]
        return (same_crop - all_pairs) / num_pairs

    def move_center(self, mean_scores: Tensor) -> None:
        """Update the running centre, given this rank's (K,) mean teacher scores."""
        self.center.lerp_(mean_over_ranks(mean_scores), 1 - self.center_momentum)
