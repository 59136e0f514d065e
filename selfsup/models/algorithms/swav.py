"""Swapping assignments between views (Caron et al., 2020, arXiv:2006.09882)."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsup.errors import check_count, check_positive, check_range
from selfsup.models.algorithms.base import Update
from selfsup.models.algorithms.multi_crop import MultiCrop
from selfsup.ops.collectives import gather_batch, own_rows
from selfsup.ops.objectives import (
    cross_view_cross_entropy,
    prototypes_used,
    sinkhorn,
    spread,
)
from selfsup.registry import MODELS
from selfsup.structures import Batch, ViewShape


@MODELS.register_module()
class SwAV(MultiCrop):
    """Predict each global crop's balanced prototype assignment from the other crops.

    Args:
        num_prototypes: K. They are scaled to unit length after each update.
        temperature: τ, the temperature of the predictions.
        epsilon: ε, the temperature of the assignments.
        sinkhorn_rounds: The Sinkhorn iterations that balance the assignments.
        queue_size: The number of earlier embeddings, for each global crop, that are
            balanced together with a small batch. It is capped at the dataset size.
        queue_from_epoch: When the queue is first used: after at most a tenth of the
            run, but not before it is full.
    """

    against_collapse = 'SwAV needs Sinkhorn, and a queue if the batch is small. '

    def __init__(
        self,
        backbone: Any,
        neck: Any,
        num_prototypes: int = 3000,
        temperature: float = 0.1,
        epsilon: float = 0.05,
        sinkhorn_rounds: int = 3,
        queue_size: int = 0,
        queue_from_epoch: float = 15,
    ) -> None:
        super().__init__(backbone, neck)
        check_count('num_prototypes', num_prototypes, minimum=2)
        check_positive('temperature', temperature)
        check_positive('epsilon', epsilon)
        check_count('sinkhorn_rounds', sinkhorn_rounds)
        check_count('queue_size', queue_size, minimum=0)
        check_range('queue_from_epoch', queue_from_epoch, 0, math.inf)
        self.temperature, self.epsilon = temperature, epsilon
        self.sinkhorn_rounds = sinkhorn_rounds
        self.queue_size, self.queue_from_epoch = queue_size, queue_from_epoch
        self.uses_queue = False
        self.prototypes = nn.Linear(self.embed_channels, num_prototypes, bias=False)
        self._normalize_prototypes()

    def prepare(self, views: Mapping[str, ViewShape], num_images: int) -> None:
        super().prepare(views, num_images)
        size = min(self.queue_size, num_images)
        self.queue = nn.Buffer(
            torch.zeros(size, 2, self.embed_channels)
        )  # newest first

    def describe(self) -> Iterator[str]:
        if len(self.queue):
            yield f'Queue: {len(self.queue):,} embeddings for each global crop'

    def before_step(self, index: Tensor) -> None:
        updates = self.progress.updates
        is_full = 0 < len(self.queue) <= updates * len(index)
        is_due = updates >= self.progress.initial_steps(self.queue_from_epoch)
        self.uses_queue = is_full and is_due

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        z = F.normalize(self.online.together(self.crops_of(batch)), dim=2)
        scores = self.prototypes(z)
        codes = torch.stack([self._assign(scores[crop], crop) for crop in range(2)])
        log_p = (scores / self.temperature).log_softmax(2)
        if len(self.queue):
            self.pending.append(gather_batch(z[:2].detach().transpose(0, 1)))
        return {
            'loss': cross_view_cross_entropy(log_p, codes),
            'spread': spread(z[0]),
            'prototypes_used': prototypes_used(scores[:2]),
        }

    @torch.no_grad()
    def _assign(self, scores: Tensor, crop: int) -> Tensor:
        """Return the (B, K) codes for the (B, K) scores of a global crop."""
        rows = [scores]
        if self.uses_queue:
            rows.append(self.prototypes(own_rows(self.queue[:, crop])))
        balanced = sinkhorn(torch.cat(rows) / self.epsilon, self.sinkhorn_rounds)
        return balanced[: len(scores)].exp()

    def after_update(self, update: Update) -> None:
        self._normalize_prototypes()
        self.queue.copy_(torch.cat([*self.pending, self.queue])[: len(self.queue)])

    @torch.no_grad()
    def _normalize_prototypes(self) -> None:
        self.prototypes.weight.copy_(F.normalize(self.prototypes.weight, dim=1))
