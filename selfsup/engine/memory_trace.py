"""Predicts a step's peak memory by tracing steps on a few images.

Between two operators, the bytes held by tensors are a linear function of the number of
images. So traces at a few small sizes predict the trace, and its peak, at any size.
Trying the real size is not safe: a rank that runs out of memory during a step leaves
the other ranks waiting in a collective.
"""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from selfsup.distributed.fsdp import is_sharded

# Split in two chunks, these give (2, 2), (2, 3) and (3, 3). Batch norm needs at least
# two images per chunk.
CHUNKED_SIZES = (4, 5, 6)
UNCHUNKED_SIZES = (2, 3)


class MemoryTrace(TorchDispatchMode):
    """Records the memory used by the tensors that are created inside this context.

    Attributes:
        bytes: After each operator, the total size of those that are still alive.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.bytes: list[int] = []
        self._device_type, self._alive = device.type, 0

    def _storages(self, values: Any) -> Iterator[torch.UntypedStorage]:
        """Yield the storages of tensors in nested lists, faster than `tree_leaves`."""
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
            return NotImplemented  # It is dispatched again on the local shards.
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
    """A linear model of the bytes in use after each operator of a step.

    Attributes:
        fixed: (operators,) bytes that do not depend on the number of images.
        per_held: (operators,) bytes per image of the chunk being computed.
        per_other: (operators,) bytes per image of the other chunks.
    """

    fixed: np.ndarray
    per_held: np.ndarray
    per_other: np.ndarray

    def peak(self, images: int, chunk: int) -> int:
        """Return the peak bytes for `images` images, in chunks of `chunk` images."""
        others = self.per_other * (images - chunk)
        return int((self.fixed + self.per_held * chunk + others).max())

    @classmethod
    def fit(cls, traces: Sequence[Sequence[int]]) -> 'MemoryModel':
        """Fit the model to the traces at `UNCHUNKED_SIZES` or at `CHUNKED_SIZES`."""
        if len({len(trace) for trace in traces}) > 1:
            # The operators depend on the data, so scale the peak with the chunk size.
            per_image = np.array([max(traces[-1]) / UNCHUNKED_SIZES[-1]])
            return cls(0 * per_image, per_image, 0 * per_image)
        # Each trace has one image more than the previous one, in one of the chunks.
        slopes = np.diff(traces, axis=0).clip(0)
        fixed = np.array(traces[0]) - 2 * slopes.sum(0)
        return cls(fixed, slopes.max(0), slopes.min(0))
