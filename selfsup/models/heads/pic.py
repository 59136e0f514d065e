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
    """A softmax classifier over the images in the batch and the recently seen images.

    The class weights are trained by their own momentum SGD, independent of the
    network's optimizer.

    Args:
        negatives: K, the number of most recently sampled images to use as negatives. It
            is capped at the dataset size. None uses all images, at a cost that grows
            with the dataset.
        cosine: False uses dot products without a temperature.
        lr_mult: The learning rate of the class weights, as a multiple of the
            optimizer's.
        momentum, weight_decay: The SGD settings for the class weights.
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
        """Create the table of class weights for `count` images."""
        self.table = self._make_table(count)
        self.negatives = self.negatives and min(self.negatives, count)

    def bytes_at_most(self, rows: int) -> int:
        """Return the peak device memory in bytes for a step with `rows` embeddings.

        It assumes that `recent` is full.
        """
        table = self.table
        classes = min(table.size, (self.negatives or table.size) + rows)
        # Log-probabilities and two gradients; weights, velocities and their copies.
        step = 4 * classes * (3 * rows + 8 * table.channels)
        return step + (0 if table.in_host_memory else table.shard.nbytes)

    def choose_classes(self, batch: Tensor) -> None:
        """Fetch this step's class weights, given the global batch's image indices."""
        self._drawn = torch.cat([self.recent, batch])
        # Sorted and unique, so that a repeated image is not its own negative.
        ids = self._drawn.unique() if self.negatives else torch.arange(self.table.size)
        self._weights = self.table.check_out(ids)
        self._ids = ids.to(self._weights.device, non_blocking=True)

    def forward(self, z: Tensor, index: Tensor, train_classes: bool = True) -> Tensor:
        """Return the mean cross-entropy.

        Args:
            z: (V·B, D) embeddings, ordered by crop and then by image.
            index: The (B,) dataset indices of the images.
            train_classes: False detaches the class weights.
        """
        weights = self._weights if train_classes else self._weights.detach()
        logits = (
            cosine_logits(z, weights, self.temperature)
            if self.cosine
            else z @ weights.T
        )
        classes = torch.searchsorted(self._ids, index)
        return F.cross_entropy(logits, classes.repeat(len(z) // len(index)))

    def update(self, lr: float, loss_scale: float) -> None:
        """Take an SGD step on the class weights, and update the recent images."""
        self.table.update(lr * self.lr_mult, loss_scale)
        if self.negatives:
            self.recent = self._drawn[-self.negatives :]

    def get_extra_state(self) -> Tensor:
        """Return the indices of the recent images, to store in checkpoints."""
        return self.recent

    def set_extra_state(self, state: Any) -> None:
        self.recent = state.clone()
