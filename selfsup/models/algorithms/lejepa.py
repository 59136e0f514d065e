"""LeJEPA (Balestriero and LeCun, 2025, arXiv:2511.08544)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from selfsup.errors import check_count, check_range
from selfsup.models.algorithms.multi_crop import MultiCrop
from selfsup.ops import seeds
from selfsup.ops.objectives import spread
from selfsup.ops.regularizers import sigreg
from selfsup.registry import MODELS
from selfsup.structures import Batch


@MODELS.register_module()
class LeJEPA(MultiCrop):
    """Pull each crop to the mean of the global crops, and keep the batch Gaussian.

    Args:
        sigreg_weight: λ. SIGReg grows with the batch size, so λ depends on it.
        num_directions: The number of random directions along which SIGReg tests.
    """

    against_collapse = 'LeJEPA needs a large enough sigreg_weight. '

    def __init__(
        self,
        backbone: Any,
        neck: Any,
        sigreg_weight: float = 0.05,
        num_directions: int = 1024,
    ) -> None:
        super().__init__(backbone, neck)
        check_range('sigreg_weight', sigreg_weight, 0, 1)
        check_count('num_directions', num_directions)
        self.sigreg_weight, self.num_directions = sigreg_weight, num_directions

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        z = self.online.together(self.crops_of(batch))
        invariance = (z - z[:2].mean(0)).square().mean()
        statistic = sigreg(z, self.directions(z))
        return {
            'loss': torch.lerp(invariance, statistic, self.sigreg_weight),
            'invariance': invariance,
            'sigreg': statistic,
            'spread': spread(z[0]),
        }

    def directions(self, like: Tensor) -> Tensor:
        """Return this step's (M, D) unit vectors. They depend only on the step."""
        step = like.new_full((), self.progress.updates, dtype=torch.int64)
        count = self.num_directions * like.shape[-1]
        noise = seeds.normal(step, seeds.DIRECTIONS, count).to(like.dtype)
        return F.normalize(noise.view(self.num_directions, -1), dim=1)
