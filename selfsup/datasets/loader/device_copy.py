"""Joining a batch's pieces on the device, while it computes the batch before."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar('T')
Pieces = Mapping[str, Sequence[Tensor]]  # for each view, (..., B, H, W, C) pieces
Views = dict[str, Tensor]
_IMAGE_AXIS = -4

# A process that is forked during a copy would inherit the locks that the copy holds.
_copying = threading.Lock()
os.register_at_fork(
    before=_copying.acquire,
    after_in_parent=_copying.release,
    after_in_child=_copying.release,
)


def joined_on_device(
    batches: Iterable[tuple[Pieces, T]], device: torch.device
) -> Iterator[tuple[Views, T]]:
    """Yield each batch's views on `device`, and whatever came with them."""
    # With `map`, no variable keeps a batch's pieces while the next ones arrive.
    if device.type == 'cuda':
        return _one_ahead(iter(batches), device)
    return map(lambda batch: (_join_on_host(batch[0]), batch[1]), batches)


def _join_on_host(views: Pieces) -> Views:
    return {
        name: torch.cat([*pieces], _IMAGE_AXIS) if len(pieces) > 1 else pieces[0]
        for name, pieces in views.items()
    }


def _one_ahead(
    batches: Iterator[tuple[Pieces, T]], device: torch.device
) -> Iterator[tuple[Views, T]]:
    """Copy on a thread and a stream of their own. Only this thread loads."""
    stream = torch.cuda.Stream(device)
    with ThreadPoolExecutor(1, 'copy', torch.cuda.set_device, (device,)) as thread:

        def start(batch: tuple[Pieces, T]) -> Future[tuple[Views, T]]:
            return thread.submit(_prepare_copy(*batch, device, stream))

        copies = map(start, batches)
        ready = [next(copies, None)]
        while ready[0]:
            ready[0].result()  # Its pieces' files are now free for the workers.
            ready.append(next(copies, None))
            yield ready.pop(0).result()  # type: ignore[union-attr]


def _prepare_copy(
    views: Pieces, rest: T, device: torch.device, stream: torch.cuda.Stream
) -> Callable[[], tuple[Views, T]]:
    """Allocate the joined views, and return the function that fills them."""
    joined: Views = {}
    pairs: list[tuple[Tensor, Tensor]] = []
    for name, pieces in views.items():
        sizes = [piece.shape[_IMAGE_AXIS] for piece in pieces]
        shape = list(pieces[0].shape)
        shape[_IMAGE_AXIS] = sum(sizes)
        # From the main stream's pool, so that activations can reuse the memory.
        joined[name] = torch.empty(shape, dtype=pieces[0].dtype, device=device)
        pairs += zip(pieces, joined[name].split(sizes, _IMAGE_AXIS), strict=True)
    # Kernels that are still queued may be using that memory.
    stream.wait_stream(torch.cuda.current_stream(device))

    def copy() -> tuple[Views, T]:
        with _copying, torch.cuda.stream(stream):
            while pairs:
                piece, target = pairs.pop()
                pinned = torch.empty(piece.shape, dtype=piece.dtype, pin_memory=True)
                # torch's copy would wake a pool of threads on the workers' cores.
                np.copyto(pinned.numpy(), piece.numpy())
                target.copy_(pinned, non_blocking=True)
                stream.synchronize()  # so that pinned memory is reused at once
        return joined, rest

    return copy
