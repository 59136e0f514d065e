"""SimCLR (Chen et al., 2020, arXiv:2002.05709)."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from selfsup.errors import check_positive
from selfsup.models.algorithms.base import Algorithm
from selfsup.ops.objectives import log_partition, spread
from selfsup.registry import MODELS
from selfsup.structures import Batch


@MODELS.register_module()
class SimCLR(Algorithm):
    """Match each view to the other view of its image, among all in the global batch."""

    required_views = ('view1', 'view2')

    def __init__(self, backbone: Any, neck: Any, temperature: float = 0.1) -> None:
        super().__init__(backbone, neck)
        check_positive('temperature', temperature)
        self.temperature = temperature

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        # One pass, so that BN sees both views, as in the released code.
        both = self.online(batch['views']['view1'].join(batch['views']['view2']))
        z1, z2 = F.normalize(both, dim=1).chunk(2)
        tau = self.temperature
        partitions = log_partition(z1, z1, z2, tau) + log_partition(z2, z2, z1, tau)
        # The released code sums the two directions, where the paper takes their mean.
        loss = (partitions - 2 * (z1 * z2).sum(1) / tau).mean()
        return {'loss': loss, 'spread': spread(z1)}
