"""Barlow Twins (Zbontar et al., 2021, arXiv:2103.03230)."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from selfsup.errors import check_range
from selfsup.models.algorithms.base import Algorithm
from selfsup.ops.collectives import gather_batch
from selfsup.ops.objectives import spread
from selfsup.ops.regularizers import cross_products
from selfsup.registry import MODELS
from selfsup.structures import Batch


@MODELS.register_module()
class BarlowTwins(Algorithm):
    """Make the cross-correlation matrix of two views' embeddings the identity.

    Args:
        redundancy_weight: λ, the weight of the squared off-diagonal entries.
    """

    required_views = ('view1', 'view2')
    against_collapse = 'Barlow Twins needs a large enough redundancy_weight. '

    def __init__(
        self, backbone: Any, neck: Any, redundancy_weight: float = 0.0051
    ) -> None:
        super().__init__(backbone, neck)
        check_range('redundancy_weight', redundancy_weight, 0, math.inf)
        self.redundancy_weight = redundancy_weight

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        views = [batch['views']['view1'], batch['views']['view2']]
        z1, z2 = self.online.each(views)
        a, b = (
            F.batch_norm(gather_batch(z), None, None, training=True) for z in (z1, z2)
        )
        diagonal, redundancy = cross_products(a / len(a), b)
        invariance = (diagonal - 1).square().sum()
        return {
            'loss': invariance + self.redundancy_weight * redundancy,
            'invariance': invariance,
            'redundancy': redundancy,
            'spread': spread(z1),
        }
