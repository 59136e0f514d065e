"""Simple Siamese networks (Chen and He, 2020, arXiv:2011.10566)."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from selfsup.errors import UserError, check_range
from selfsup.models.algorithms.base import Algorithm, Update
from selfsup.models.layers import Teacher
from selfsup.models.layers.target_bank import TargetBank
from selfsup.ops.objectives import spread
from selfsup.registry import MODELS
from selfsup.structures import Batch, View, ViewShape


@MODELS.register_module()
class SimSiam(Algorithm):
    """From each of two views, predict the same network's projection of the other.

    All arguments after `head` are for the paper's ablations.

    Args:
        stop_gradient: False lets gradients flow through the targets.
        symmetric: False predicts only view 2 from view 1.
        target_interval: Compute the targets with a copy of the network that is
            refreshed after this many optimizer steps, or after each 'epoch'.
        bank_momentum: Use a per-image moving average with this momentum as the target.
    """

    against_collapse = 'SimSiam needs its predictor and model.stop_gradient=True. '

    def __init__(
        self,
        backbone: Any,
        neck: Any,
        head: Any,
        stop_gradient: bool = True,
        symmetric: bool = True,
        target_interval: int | str | None = None,
        bank_momentum: float | None = None,
    ) -> None:
        super().__init__(backbone, neck, head)
        self.stop_gradient, self.symmetric = stop_gradient, symmetric
        self.teacher = None
        if target_interval is not None:
            self.teacher = Teacher(self.online, momentum=0, interval=target_interval)
        self.bank_momentum = bank_momentum
        self.bank: TargetBank | None = None

    def warnings(self, batch_size: int, optimizer: str) -> Iterator[str]:
        if optimizer == 'SGD' and batch_size > 2048:
            yield (
                f'A batch of {batch_size} is too large for SimSiam with SGD: the paper '
                'reports 64.0% at 4096, and about 68% from 256 to 2048. Lower the '
                'batch size.'
            )

    def prepare(self, views: Mapping[str, ViewShape], num_images: int) -> None:
        if (
            set(views) != {'view1', 'view2'}
            or len({v.crops for v in views.values()}) > 1
        ):
            raise UserError(
                "SimSiam needs the views 'view1' and 'view2', with the same number of "
                'crops.'
            )
        if self.bank_momentum is not None:
            check_range('bank_momentum', self.bank_momentum, 0, 1)
            channels = self.embed_channels
            self.bank = TargetBank(num_images, channels, self.bank_momentum)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        crops = (batch['views'][name].crops() for name in ('view1', 'view2'))
        losses = []
        for x1, x2 in zip(*crops, strict=True):
            z1, z2 = self.online.each([x1, x2])
            losses.append(self.head(z1, self._target(x2, z2, batch['index'])))
            if self.symmetric:
                losses.append(self.head(z2, self._target(x1, z1, batch['index'])))
        return {'loss': torch.stack(losses).mean(), 'spread': spread(z1)}

    def _target(self, view: View, z: Tensor, index: Tensor) -> Tensor:
        if self.teacher:
            z = self.teacher(view)
        if self.bank:
            z = self.bank(z, index)
            self.pending.append((z, index))
        return z.detach() if self.stop_gradient else z

    def after_update(self, update: Update) -> None:
        if self.bank:
            for targets, index in self.pending:
                self.bank.store(targets, index)
