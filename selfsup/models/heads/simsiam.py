"""SimSiam's predictor and distance."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from selfsup.errors import check_choice
from selfsup.models.heads.predictor import build_predictor
from selfsup.ops.objectives import soft_cross_entropy
from selfsup.registry import MODELS

_DISTANCES = {
    'cosine': lambda p, z: (
        -(F.normalize(p, dim=1) * F.normalize(z, dim=1)).sum(1).mean()
    ),
    'cross_entropy': lambda p, z: soft_cross_entropy(p.log_softmax(1), z.softmax(1)),
}


@MODELS.register_module()
class SimSiamHead(nn.Module):
    """Computes SimSiam's loss D(h(z), target) for (B, D) inputs.

    Args:
        predictor: h, as a neck or its config. None is the identity.
        distance: 'cosine' is −cos(p, z); 'cross_entropy' is −softmax(z)·log softmax(p).
    """

    def __init__(
        self, in_channels: int, predictor: Any, distance: str = 'cosine'
    ) -> None:
        super().__init__()
        check_choice('distance', distance, _DISTANCES)
        self.predictor = build_predictor(predictor, in_channels)
        self.distance = _DISTANCES[distance]

    def forward(self, z: Tensor, target: Tensor) -> Tensor:
        return self.distance(self.predictor(z), target)
