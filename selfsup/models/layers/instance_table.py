"""One trained row for each image, of which a step touches only a few."""

from typing import Any

import torch
from mmengine.dist import get_rank, get_world_size
from torch import Tensor, nn

from selfsup.ops.collectives import sum_over_ranks_

_CHUNK_ROWS = 2**16
_MAX_DEVICE_BYTES = 2 * 10**9  # A larger shard stays in host memory.


class InstanceTable(nn.Module):
    """Rows trained by momentum SGD, exactly as if every step updated all of them.

    A row with no gradient still decays and coasts: its weight and velocity are
    multiplied by A = [[1 − ηλ, −ηm], [λ, m]]. `products[s]` is the product of the As
    since step s, in float64, and brings a row last written at s up to date. (Dividing
    prefix products would be cheaper, but loses all precision within 400 steps.)

    Row i belongs to rank i mod R, and only the rows in use are exchanged. They are no
    parameters, so neither DDP nor the optimizer sees them. All ranks must make each
    call, `state_dict` included.

    Args:
        correct: False leaves unused rows as they are, for the ablation.
        catch_up_every: Updates after which all rows are brought up to date, which
            bounds `products`.
        in_host_memory: By default, only if a rank's share is over 2 GB.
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
        own = len(range(get_rank(), size, get_world_size()))
        self.shard = torch.zeros(own, 2, channels)  # weight and velocity
        for ids in torch.arange(size).split(_CHUNK_ROWS):
            # Every rank draws every row, so their number does not change the values.
            mine, places = self._locate(ids)
            self.shard[places, 0] = 0.01 * torch.randn(len(ids), channels)[mine]
        self.written = torch.zeros(own, dtype=torch.int32)  # each row's s
        self.products = torch.eye(2, dtype=torch.float64)[None]
        too_large = self.shard.nbytes > _MAX_DEVICE_BYTES
        self.in_host_memory = too_large if in_host_memory is None else in_host_memory

    @staticmethod
    def _locate(ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return where this rank's ids stand in `ids`, and where in its shard."""
        mine = torch.where(ids % get_world_size() == get_rank())[0]
        return mine, ids[mine] // get_world_size()

    def _to_shard(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.shard.device, non_blocking=tensor.is_cpu)

    def _current(self, places: Tensor) -> Tensor:
        """Return an up-to-date (n, 2, D) copy of some of the shard's rows."""
        state = self.shard.index_select(0, self._to_shard(places))
        if not self.correct:
            return state
        written = self.written[places]
        stale = torch.where(written < len(self.products) - 1)[0]
        products = self._to_shard(self.products[written[stale]].to(state.dtype))
        stale = self._to_shard(stale)
        w, u = state[stale].split(1, dim=1)
        # Not a matrix product, which a GPU may round to TF32.
        state[stale] = products[..., :1] * w + products[..., 1:] * u
        return state

    def _exchange(self, count: int, mine: Tensor, values: Tensor) -> Tensor:
        """Return `count` rows on the device, each filled in by its owner."""
        device = self.anchor.device
        values = values.to(device, non_blocking=values.is_cpu)
        if get_world_size() == 1:
            return values
        rows = values.new_zeros(count, *values.shape[1:])
        rows[mine.to(device, non_blocking=True)] = values
        return sum_over_ranks_(rows)

    def check_out(self, ids: Tensor) -> Tensor:
        """Return the (n, D) weights of distinct host `ids`, as a leaf for `update`."""
        if not self.in_host_memory:
            self.shard = self.shard.to(self.anchor.device)
        self._mine, self._places = self._locate(ids)
        self._state = self._current(self._places)
        weights = self._exchange(len(ids), self._mine, self._state[:, 0].clone())
        self._weights = weights.requires_grad_()
        return self._weights

    @torch.no_grad()
    def update(self, lr: float, loss_scale: float = 1.0) -> None:
        """Make one SGD step with the gradient of the rows that are checked out."""
        gradient = self._weights.grad
        assert gradient is not None
        if get_world_size() > 1:
            mine = self._mine.to(gradient.device, non_blocking=True)
            gradient = sum_over_ranks_(gradient)[mine]
        m, decay = self.momentum, self.weight_decay
        w, u = self._state.unbind(1)
        u.mul_(m).add_(w, alpha=decay)
        u.add_(self._to_shard(gradient), alpha=1 / (loss_scale * get_world_size()))
        w.sub_(u, alpha=lr)
        self.shard.index_copy_(0, self._to_shard(self._places), self._state)

        step = self.products.new_tensor([[1 - lr * decay, -lr * m], [decay, m]])
        self.products = torch.cat([step @ self.products, self.products[-1:]])
        self.written[self._places] = len(self.products) - 1
        if len(self.products) > self.catch_up_every:
            for places in torch.arange(len(self.shard)).split(_CHUNK_ROWS):
                self.shard[self._to_shard(places)] = self._current(places)
            self.written.zero_()
            self.products = self.products[-1:].clone()

    def _whole(self, shard: Tensor) -> Tensor:
        """Put all shards together on the first rank's host; the others get nothing."""
        if get_world_size() == 1:
            return shard.cpu()
        size = self.size if get_rank() == 0 else 0
        whole = torch.empty(size, *shard.shape[1:], dtype=shard.dtype)
        for ids in torch.arange(self.size).split(_CHUNK_ROWS):
            mine, places = self._locate(ids)
            rows = self._exchange(len(ids), mine, shard[places])
            if get_rank() == 0:
                whole[ids] = rows.cpu()
        return whole

    def get_extra_state(self) -> dict[str, Tensor]:
        """Give the rows as they are: catching up would make saving change the run."""
        rows, written = self._whole(self.shard), self._whole(self.written)
        return dict(rows=rows, written=written, products=self.products)

    def set_extra_state(self, state: Any) -> None:
        self.shard.copy_(state['rows'][get_rank() :: get_world_size()])
        self.written.copy_(state['written'][get_rank() :: get_world_size()])
        self.products = state['products'].clone()
