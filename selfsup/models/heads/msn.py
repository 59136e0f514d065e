"""MSN's prototypes and objective."""

import math

import torch
from torch import Tensor, nn

from selfsup.errors import check_count, check_positive, check_range
from selfsup.ops.objectives import (
    cosine_logits,
    me_max,
    prototypes_used,
    sinkhorn,
    soft_cross_entropy,
)
from selfsup.ops.schedules import Progress, ScheduleLike, as_schedule
from selfsup.registry import MODELS


@MODELS.register_module()
class MSNHead(nn.Module):
    """Matches the anchors' prototype assignments to the target's sharper assignment.

    Args:
        num_prototypes: K, the number of prototypes.
        temperature: The temperature of the anchors.
        sharpen: ρ, as a number or a schedule. The target's temperature is ρ times
            `temperature`.
        sinkhorn_rounds: The Sinkhorn iterations that balance the targets. 0 turns
            balancing off.
        me_max_weight: λ, the weight of log K − H(mean anchor assignment).
        entropy_weight: The weight of the mean entropy of the individual anchors.
    """

    def __init__(
        self,
        in_channels: int,
        num_prototypes: int = 1024,
        temperature: float = 0.1,
        sharpen: ScheduleLike = 0.25,
        sinkhorn_rounds: int = 3,
        me_max_weight: float = 1.0,
        entropy_weight: float = 0.0,
    ) -> None:
        super().__init__()
        check_count('num_prototypes', num_prototypes, minimum=2)
        check_count('sinkhorn_rounds', sinkhorn_rounds, minimum=0)
        check_positive('temperature', temperature)
        check_range('me_max_weight', me_max_weight, 0, math.inf)
        check_range('entropy_weight', entropy_weight, 0, math.inf)
        self.sharpen = as_schedule('sharpen', sharpen)
        check_positive('sharpen', min(self.sharpen.start, self.sharpen.final))
        self.temperature = temperature
        self.sinkhorn_rounds = sinkhorn_rounds
        self.me_max_weight = me_max_weight
        self.entropy_weight = entropy_weight
        bound = in_channels**-0.5
        prototypes = torch.empty(num_prototypes, in_channels).uniform_(-bound, bound)
        self.prototypes = nn.Parameter(prototypes)

    def forward(
        self, anchors: Tensor, target: Tensor, progress: Progress
    ) -> dict[str, Tensor]:
        """Return the loss and the values to log.

        Args:
            anchors: (V·B, D) embeddings, ordered by crop and then by image.
            target: The (B, D) target embeddings of the same images.
        """
        with torch.no_grad():
            target_tau = self.temperature * self.sharpen(progress)
            log_target = cosine_logits(target, self.prototypes, target_tau).log_softmax(
                1
            )
            p_target = sinkhorn(log_target, self.sinkhorn_rounds).exp()
        logits = cosine_logits(anchors, self.prototypes, self.temperature)
        log_p = logits.log_softmax(1).unflatten(0, (-1, len(target)))
        p = log_p.exp()

        cross_entropy = soft_cross_entropy(log_p, p_target)
        imbalance = me_max(p)
        loss = cross_entropy + self.me_max_weight * imbalance
        if self.entropy_weight:
            loss = loss + self.entropy_weight * soft_cross_entropy(log_p, p)
        return {
            'loss': loss,
            'cross_entropy': cross_entropy,
            'me_max': imbalance,
            'confidence': p_target.amax(1).mean(),
            'prototypes_used': prototypes_used(log_target),
        }
