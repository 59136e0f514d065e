"""PIC's classifier, with one class for each image."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selfsup.errors import check_count, check_positive, check_range
from selfsup.models.layers.instance_table import InstanceTable
from selfsup.ops.objectives import cosine_logits
from selfsup.registry import MODELS


@MODELS.register_module()
class PICHead(nn.Module):
    """A softmax over the batch's images and the most recently seen ones.

    The classes have a momentum SGD of their own, whatever trains the network.

    Args:
        negatives: K, how many of the last draws supply negatives; at most the number
            of images. None takes every image, at a cost that grows with the data.
        cosine: False uses plain products, with no temperature.
        lr_mult: The classes' learning rate over the optimizer's.
        correct, catch_up_every, in_host_memory: See `InstanceTable`.
    """

    def __init__(
        self,
        in_channels: int,
        temperature: float = 0.2,
        negatives: int | None = 65536,
        cosine: bool = True,
        lr_mult: float = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 1e-4,
        correct: bool = True,
        catch_up_every: int = 10_000,
        in_host_memory: bool | None = None,
    ) -> None:
        super().__init__()
        check_positive('temperature', temperature)
        check_positive('lr_mult', lr_mult)
        check_range('momentum', momentum, 0, 1)
        check_range('weight_decay', weight_decay, 0, math.inf)
        check_count('catch_up_every', catch_up_every)
        if negatives is not None:
            check_count('negatives', negatives)
        self.temperature, self.cosine = temperature, cosine
        self.negatives, self.lr_mult = negatives, lr_mult
        self._make_table = partial(
            InstanceTable,
            channels=in_channels,
            momentum=momentum,
            weight_decay=weight_decay,
            correct=correct,
            catch_up_every=catch_up_every,
            in_host_memory=in_host_memory,
        )
        self.recent = torch.empty(0, dtype=torch.int64)  # on the host, oldest first

    def set_classes(self, count: int) -> None:
        self.table = self._make_table(count)
        self.negatives = self.negatives and min(self.negatives, count)

    def bytes_at_most(self, rows: int) -> int:
        """Return the device memory for `rows` embeddings, once `recent` is full."""
        table = self.table
        classes = min(table.size, (self.negatives or table.size) + rows)
        # Log-probabilities and two gradients; weights, velocities and their copies.
        step = 4 * classes * (3 * rows + 8 * table.channels)
        return step + (0 if table.in_host_memory else table.shard.nbytes)

    def choose_classes(self, batch: Tensor) -> None:
        """Take the step's classes out of the table, given the global batch's ids."""
        self._drawn = torch.cat([self.recent, batch])
        # Sorted and distinct: an image that comes again is not its own negative.
        ids = self._drawn.unique() if self.negatives else torch.arange(self.table.size)
        self._weights = self.table.check_out(ids)
        self._ids = ids.to(self._weights.device, non_blocking=True)

    def forward(self, z: Tensor, index: Tensor, train_classes: bool = True) -> Tensor:
        """Return the mean cross-entropy of (V·B, D) embeddings of the (B,) images."""
        weights = self._weights if train_classes else self._weights.detach()
        logits = (
            cosine_logits(z, weights, self.temperature)
            if self.cosine
            else z @ weights.T
        )
        classes = torch.searchsorted(self._ids, index)
        return F.cross_entropy(logits, classes.repeat(len(z) // len(index)))

    def update(self, lr: float, loss_scale: float) -> None:
        self.table.update(lr * self.lr_mult, loss_scale)
        if self.negatives:
            self.recent = self._drawn[-self.negatives :]

    def get_extra_state(self) -> Tensor:
        return self.recent

    def set_extra_state(self, state: Any) -> None:
        self.recent = state.clone()
