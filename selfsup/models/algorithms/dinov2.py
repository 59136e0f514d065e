"""DINOv2 (Oquab et al., 2023, arXiv:2304.07193)."""

import math
from typing import Any

from torch import Tensor

from selfsup.errors import check_count, check_range
from selfsup.models.algorithms.ibot import IBOT
from selfsup.ops.regularizers import koleo
from selfsup.ops.schedules import ScheduleLike
from selfsup.registry import MODELS


@MODELS.register_module()
class DINOv2(IBOT):
    """iBOT, plus the KoLeo term that pushes each image away from its nearest neighbour.

    Args:
        koleo_weight: The weight of that term, for each of the two global crops.
        koleo_group: The most images among which a neighbour is searched. The released
            code searches within one GPU's images.
    """

    centers_all_patches = False

    def __init__(
        self,
        backbone: Any,
        neck: Any,
        head: Any,
        momentum: ScheduleLike,
        mask: Any,
        patch_neck: Any = None,
        koleo_weight: float = 0.1,
        koleo_group: int = 64,
    ) -> None:
        super().__init__(backbone, neck, head, momentum, mask, patch_neck)
        check_range('koleo_weight', koleo_weight, 0, math.inf)
        check_count('koleo_group', koleo_group, minimum=3)  # so that no row is alone
        self.koleo_weight, self.koleo_group = koleo_weight, koleo_group

    def with_regularizer(
        self, terms: dict[str, Tensor], pooled: Tensor
    ) -> dict[str, Tensor]:
        first, second = (koleo(crop, self.koleo_group) for crop in pooled.chunk(2))
        loss = terms['loss'] + self.koleo_weight * (first + second)
        return terms | {'loss': loss, 'koleo': (first + second) / 2}
