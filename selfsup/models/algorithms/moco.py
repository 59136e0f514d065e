"""Momentum Contrast, version 2 (Chen et al., 2020, arXiv:2003.04297)."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.dist import get_rank, get_world_size
from torch import Tensor, nn

from selfsup.errors import check_count, check_positive
from selfsup.models.algorithms.base import Algorithm, Update
from selfsup.models.layers import Teacher
from selfsup.models.layers.batch_norm import batch_norms, preserve_statistics
from selfsup.ops.collectives import gather_batch, own_rows
from selfsup.ops.objectives import spread
from selfsup.ops.schedules import ScheduleLike
from selfsup.registry import MODELS
from selfsup.structures import Batch, View, ViewShape


@MODELS.register_module()
class MoCo(Algorithm):
    """Match each query (view 1) to its key (view 2), against a queue of earlier keys.

    If a query and its key used the same BN statistics, the network could use them to
    cheat. So BN runs on G groups: every G-th image for the queries, and adjacent images
    for the keys. The groups are defined on the global batch, so they are the same on
    any number of ranks that divides G.

    Args:
        momentum: The key encoder's EMA momentum, as a number or a schedule.
        queue_size: The number of keys in the queue. It is capped at the dataset size,
            so that an image is not its own negative.
        norm_groups: G, which is the number of GPUs in the paper.
    """

    required_views = ('view1', 'view2')

    def __init__(
        self,
        backbone: Any,
        neck: Any,
        momentum: ScheduleLike = 0.999,
        temperature: float = 0.2,
        queue_size: int = 65536,
        norm_groups: int = 8,
    ) -> None:
        super().__init__(backbone, neck)
        check_positive('temperature', temperature)
        check_count('queue_size', queue_size)
        check_count('norm_groups', norm_groups, minimum=2)
        self.temperature, self.queue_size = temperature, queue_size
        self.norm_groups = norm_groups if batch_norms(self) else None
        self.teacher = Teacher(self.online, momentum)

    def prepare(self, views: Mapping[str, ViewShape], num_images: int) -> None:
        super().prepare(views, num_images)
        noise = torch.randn(min(self.queue_size, num_images), self.embed_channels)
        self.queue = nn.Buffer(F.normalize(noise, dim=1))  # newest first

    def describe(self) -> Iterator[str]:
        yield f'Queue: {len(self.queue):,} keys'

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        q = F.normalize(self._queries(batch['views']['view1']), dim=1)
        keys = F.normalize(self._keys(batch['views']['view2']), dim=1)
        self.pending.append(keys)
        positive = (q * own_rows(keys)).sum(1, keepdim=True)
        logits = torch.cat([positive, q @ self.queue.T], dim=1) / self.temperature
        return {'loss': -logits.log_softmax(1)[:, 0].mean(), 'spread': spread(q)}

    def _queries(self, view: View) -> Tensor:
        count = (self.norm_groups or get_world_size()) // get_world_size()
        groups = [view.part(slice(first, None, count)) for first in range(count)]
        return _forward_groups(self.online, groups).transpose(0, 1).flatten(0, 1)

    def _keys(self, view: View) -> Tensor:
        """Return the keys of the global batch."""
        if not self.norm_groups:
            return gather_batch(self.teacher(view))
        full_view = View(*(gather_batch(each[0])[None] for each in view[:2]))  # type: ignore[arg-type]
        size = full_view.seeds.shape[1] // self.norm_groups
        local_groups = range(get_rank(), self.norm_groups, get_world_size())
        groups = [full_view.part(slice(g * size, (g + 1) * size)) for g in local_groups]
        return gather_batch(_forward_groups(self.teacher, groups)).flatten(0, 1)

    def after_update(self, update: Update) -> None:
        self.queue.copy_(torch.cat([*self.pending, self.queue])[: len(self.queue)])


def _forward_groups(network: nn.Module, groups: Sequence[View]) -> Tensor:
    """Run each group separately, and stack the outputs.

    Only the first group updates the BN running statistics, like the first GPU in DDP.
    """
    outputs = []
    for index, group in enumerate(groups):
        with preserve_statistics(network) if index > 0 else nullcontext():
            outputs.append(network(group))
    return torch.stack(outputs)
