"""Variance-invariance-covariance regularization (Bardes et al., arXiv:2105.04906)."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from selfsup.errors import check_range
from selfsup.models.algorithms.base import Algorithm
from selfsup.ops.objectives import spread
from selfsup.ops.regularizers import variance_and_covariance
from selfsup.registry import MODELS
from selfsup.structures import Batch


@MODELS.register_module()
class VICReg(Algorithm):
    """Pull two views together, and keep the channels varied and uncorrelated.

    Args:
        invariance_weight, variance_weight, covariance_weight: λ, μ and ν.
    """

    required_views = ('view1', 'view2')
    against_collapse = 'VICReg needs a variance_weight as large as invariance_weight. '

    def __init__(
        self,
        backbone: Any,
        neck: Any,
        invariance_weight: float = 25.0,
        variance_weight: float = 25.0,
        covariance_weight: float = 1.0,
    ) -> None:
        super().__init__(backbone, neck)
        self.weights = dict(
            invariance=invariance_weight,
            variance=variance_weight,
            covariance=covariance_weight,
        )
        for name, weight in self.weights.items():
            check_range(f'{name}_weight', weight, 0, math.inf)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        z1, z2 = self.online.each([batch['views']['view1'], batch['views']['view2']])
        (v1, c1), (v2, c2) = map(variance_and_covariance, (z1, z2))
        # The released code halves the variance term, where the paper does not.
        terms = dict(
            invariance=F.mse_loss(z1, z2), variance=(v1 + v2) / 2, covariance=c1 + c2
        )
        loss: Any = sum(self.weights[name] * term for name, term in terms.items())
        return {'loss': loss, **terms, 'spread': spread(z1)}
