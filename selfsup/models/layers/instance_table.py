"""A table with one trainable row per image, of which each step uses only a few."""

from typing import Any

import torch
from mmengine.dist import get_rank, get_world_size
from torch import Tensor, nn

from selfsup.ops.collectives import sum_over_ranks_

_CHUNK_ROWS = 2**16
_MAX_DEVICE_BYTES = 2 * 10**9  # A larger shard stays in host memory.


class InstanceTable(nn.Module):
    """Rows trained by momentum SGD, exactly as if every step updated all of them.

    A row without a gradient still changes through weight decay and momentum: each step
    multiplies its (weight, velocity) by A = [[1 − ηλ, −ηm], [λ, m]], where η is the
    learning rate, λ the weight decay and m the momentum. `products[s]` is the float64
    product of all A since step s. It brings a row that was last written at step s up to
    date. (Dividing prefix products would be cheaper, but loses all precision within 400
    steps.)

    With R ranks, row i is stored on rank i mod R, and only the rows in use are
    exchanged. The rows are not parameters, so DDP and the optimizer ignore them. Every
    method, including `state_dict`, must be called on all ranks.

    Args:
        size, channels: The number of rows and their width D.
        correct: False leaves unused rows unchanged, for the paper's ablation.
        catch_up_every: The number of updates after which all rows are brought up to
            date. This limits the length of `products`.
        in_host_memory: Whether to keep the table in host memory. By default, only if a
            rank's shard is larger than 2 GB.
    """

    def __init__(
        self,
        size: int,
        channels: int,
        momentum: float,
        weight_decay: float,
        correct: bool = True,
        catch_up_every: int = 10_000,
        in_host_memory: bool | None = None,
    ) -> None:
        super().__init__()
        self.size, self.channels = size, channels
        self.momentum, self.weight_decay = momentum, weight_decay
        self.correct, self.catch_up_every = correct, catch_up_every
        self.anchor = nn.Buffer(torch.empty(0), persistent=False)  # follows `.to()`
        local_size = len(range(get_rank(), size, get_world_size()))
        self.shard = torch.zeros(local_size, 2, channels)  # weight and velocity
        for ids in torch.arange(size).split(_CHUNK_ROWS):
            # Every rank samples all rows, so the values do not depend on the world
            # size.
            owned, shard_rows = self._locate(ids)
            self.shard[shard_rows, 0] = 0.01 * torch.randn(len(ids), channels)[owned]
        # the step s of each row's last write
        self.written = torch.zeros(local_size, dtype=torch.int32)
        self.products = torch.eye(2, dtype=torch.float64)[None]
        too_large = self.shard.nbytes > _MAX_DEVICE_BYTES
        self.in_host_memory = too_large if in_host_memory is None else in_host_memory

    @staticmethod
    def _locate(ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the positions of this rank's ids in `ids`, and in its shard."""
        owned = torch.where(ids % get_world_size() == get_rank())[0]
        return owned, ids[owned] // get_world_size()

    def _to_shard(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.shard.device, non_blocking=tensor.is_cpu)

    def _read_rows(self, shard_rows: Tensor) -> Tensor:
        """Return an up-to-date (n, 2, D) copy of some of the shard's rows."""
        state = self.shard.index_select(0, self._to_shard(shard_rows))
        if not self.correct:
            return state
        written = self.written[shard_rows]
        stale = torch.where(written < len(self.products) - 1)[0]
        products = self._to_shard(self.products[written[stale]].to(state.dtype))
        stale = self._to_shard(stale)
        w, u = state[stale].split(1, dim=1)
        # Avoid a matmul, which a GPU may compute in TF32.
        state[stale] = products[..., :1] * w + products[..., 1:] * u
        return state

    def _exchange(self, count: int, owned: Tensor, values: Tensor) -> Tensor:
        """Return `count` rows on the device, each from the rank that stores it."""
        device = self.anchor.device
        values = values.to(device, non_blocking=values.is_cpu)
        if get_world_size() == 1:
            return values
        rows = values.new_zeros(count, *values.shape[1:])
        rows[owned.to(device, non_blocking=True)] = values
        return sum_over_ranks_(rows)

    def check_out(self, ids: Tensor) -> Tensor:
        """Return the (n, D) weights of the rows `ids`, as a leaf tensor.

        `update` uses the gradient of this tensor.

        Args:
            ids: (n,) unique row indices, on the CPU.
        """
        if not self.in_host_memory:
            self.shard = self.shard.to(self.anchor.device)
        self._owned, self._shard_rows = self._locate(ids)
        self._state = self._read_rows(self._shard_rows)
        weights = self._exchange(len(ids), self._owned, self._state[:, 0].clone())
        self._weights = weights.requires_grad_()
        return self._weights

    @torch.no_grad()
    def update(self, lr: float, loss_scale: float = 1.0) -> None:
        """Take one SGD step on the rows from the last `check_out`.

        Args:
            loss_scale: The AMP loss scale, by which the gradient is divided.
        """
        gradient = self._weights.grad
        assert gradient is not None
        if get_world_size() > 1:
            owned = self._owned.to(gradient.device, non_blocking=True)
            gradient = sum_over_ranks_(gradient)[owned]
        m, decay = self.momentum, self.weight_decay
        w, u = self._state.unbind(1)
        u.mul_(m).add_(w, alpha=decay)
        u.add_(self._to_shard(gradient), alpha=1 / (loss_scale * get_world_size()))
        w.sub_(u, alpha=lr)
        self.shard.index_copy_(0, self._to_shard(self._shard_rows), self._state)

        step = self.products.new_tensor([[1 - lr * decay, -lr * m], [decay, m]])
        self.products = torch.cat([step @ self.products, self.products[-1:]])
        self.written[self._shard_rows] = len(self.products) - 1
        if len(self.products) > self.catch_up_every:
            for shard_rows in torch.arange(len(self.shard)).split(_CHUNK_ROWS):
                self.shard[self._to_shard(shard_rows)] = self._read_rows(shard_rows)
            self.written.zero_()
            self.products = self.products[-1:].clone()

    def _gather_shards(self, shard: Tensor) -> Tensor:
        """Gather all shards on the CPU of rank 0. Other ranks get an empty tensor."""
        if get_world_size() == 1:
            return shard.cpu()
        size = self.size if get_rank() == 0 else 0
        full_tensor = torch.empty(size, *shard.shape[1:], dtype=shard.dtype)
        for ids in torch.arange(self.size).split(_CHUNK_ROWS):
            owned, shard_rows = self._locate(ids)
            rows = self._exchange(len(ids), owned, shard[shard_rows])
            if get_rank() == 0:
                full_tensor[ids] = rows.cpu()
        return full_tensor

    def get_extra_state(self) -> dict[str, Tensor]:
        """Return the full table on rank 0, without bringing its rows up to date.

        Updating the rows here would make the results depend on when checkpoints are
        saved.
        """
        rows, written = (
            self._gather_shards(self.shard),
            self._gather_shards(self.written),
        )
        return dict(rows=rows, written=written, products=self.products)

    def set_extra_state(self, state: Any) -> None:
        """Load this rank's shard from the full table."""
        self.shard.copy_(state['rows'][get_rank() :: get_world_size()])
        self.written.copy_(state['written'][get_rank() :: get_world_size()])
        self.products = state['products'].clone()
