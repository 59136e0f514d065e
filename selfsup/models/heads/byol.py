"""BYOL's predictor and loss, with the variants of its ablations."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsup.errors import check_choice, check_positive, check_range
from selfsup.models.heads.predictor import build_predictor
from selfsup.models.layers.sync_batch_norm import can_join_passes, joined_passes
from selfsup.ops.objectives import batch_standardize, least_squares_map, log_partition
from selfsup.registry import MODELS

_NORMALIZATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    'l2': lambda z: F.normalize(z, dim=1),
    'layer': lambda z: F.layer_norm(z, z.shape[1:]) / z.shape[1] ** 0.5,
    'batch': lambda z: batch_standardize(z) / z.shape[1] ** 0.5,
    'plain': lambda z: z,
}


@MODELS.register_module()
class BYOLHead(nn.Module):
    """BYOL's loss: ‖p̄ − z̄′‖² = 2 − 2·cos(p, z′), summed over both directions.

    Args:
        predictor: A neck or its config, None for no predictor, or 'closed_form' for the
            optimal linear map on the batch.
        normalization: How p and z′ are normalised to p̄ and z̄′: 'l2', 'layer', 'batch'
            or 'plain' (no normalisation).
        negatives_weight: β, the weight of InfoNCE's term for the negatives, which are
            the other images.
        temperature: α, the temperature of that term.
    """

    def __init__(
        self,
        in_channels: int,
        predictor: Any,
        normalization: str = 'l2',
        negatives_weight: float = 0.0,
        temperature: float = 0.1,
    ) -> None:
        super().__init__()
        check_choice('normalization', normalization, _NORMALIZATIONS)
        check_range('negatives_weight', negatives_weight, 0, math.inf)
        check_positive('temperature', temperature)
        self.closed_form = predictor == 'closed_form'
        self.predictor = build_predictor(
            None if self.closed_form else predictor, in_channels
        )
        self.normalize = _NORMALIZATIONS[normalization]
        self.negatives_weight = negatives_weight
        self.temperature = temperature

    def forward(self, z1: Tensor, z2: Tensor, t1: Tensor, t2: Tensor) -> Tensor:
        """Return the loss for the (B, D) projections z and targets t of two views."""
        if self.closed_form:
            p1, p2 = z1 @ least_squares_map(z1, t2), z2 @ least_squares_map(z2, t1)
        elif can_join_passes(self.predictor):
            with joined_passes(self.predictor, 2):
                p1, p2 = self.predictor(torch.cat([z1, z2])).chunk(2)
        else:
            p1, p2 = self.predictor(z1), self.predictor(z2)
        # A sum, not a mean. The scale matters because LARS does not adapt biases or BN.
        return self._distance(p1, t2, t1) + self._distance(p2, t1, t2)

    def _distance(self, p: Tensor, other_target: Tensor, same_target: Tensor) -> Tensor:
        p, target = self.normalize(p), self.normalize(other_target)
        loss = (p - target).square().sum(1).mean()
        if self.negatives_weight:
            alpha, beta = self.temperature, self.negatives_weight
            repulsion = log_partition(p, self.normalize(same_target), target, alpha)
            loss = loss + 2 * alpha * beta * repulsion.mean()
        return loss
