"""Predicting a step's peak memory from traced steps on a few images.

Between two operators, the bytes that tensors hold are a linear function of the number
of images. So traces at a few small sizes give the trace at any size, and its peak.
Trying the real size would not do: a rank that runs out of memory in the middle of a
step leaves the others waiting in a collective.
"""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from selfsup.distributed.fsdp import is_sharded

# In two even chunks, these are (2, 2), (2, 3) and (3, 3). Batch norm needs two images.
CHUNKED_SIZES = (4, 5, 6)
UNCHUNKED_SIZES = (2, 3)


class MemoryTrace(TorchDispatchMode):
    """Notes, after each operator, the bytes of the new tensors that are alive."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.bytes: list[int] = []
        self._device_type, self._alive = device.type, 0

    def _storages(self, values: Any) -> Iterator[torch.UntypedStorage]:
        """Walk an operator's tensors and lists. `tree_leaves` takes longer."""
        for value in values:
            if isinstance(value, list | tuple):
                yield from self._storages(value)
            elif (
                isinstance(value, torch.Tensor)
                and value.device.type == self._device_type
                and value.layout == torch.strided
            ):
                yield value.untyped_storage()

    def _release(self, size: int) -> None:
        self._alive -= size

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(map(is_sharded, types)):
            return NotImplemented  # It comes back as operators on the local shards.
        result = func(*args, **(kwargs or {}))
        if func.is_view:
            return result
        known = set(self._storages([args, *(kwargs or {}).values()]))
        for storage in set(self._storages([result])) - known:
            self._alive += storage.nbytes()
            weakref.finalize(storage, self._release, storage.nbytes())
        self.bytes.append(self._alive)
        return result


@dataclass(frozen=True)
class MemoryModel:
    """The bytes after each operator of a step.

    Attributes:
        per_held: For each image of the chunk that is being computed.
        per_other: For each image of the other chunks.
    """

    fixed: np.ndarray
    per_held: np.ndarray
    per_other: np.ndarray

    def peak(self, images: int, chunk: int) -> int:
        others = self.per_other * (images - chunk)
        return int((self.fixed + self.per_held * chunk + others).max())

    @classmethod
    def fit(cls, traces: Sequence[Sequence[int]]) -> 'MemoryModel':
        """Take the traces at `UNCHUNKED_SIZES`, or those at `CHUNKED_SIZES`."""
        if len({len(trace) for trace in traces}) > 1:
            # The operators depend on the data. Scale the peak up with the chunk.
            per_image = np.array([max(traces[-1]) / UNCHUNKED_SIZES[-1]])
            return cls(0 * per_image, per_image, 0 * per_image)
        # Each trace has one image more than the last, in one chunk or in the other.
        slopes = np.diff(traces, axis=0).clip(0)
        fixed = np.array(traces[0]) - 2 * slopes.sum(0)
        return cls(fixed, slopes.max(0), slopes.min(0))
