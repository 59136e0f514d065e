"""Copy a batch's pieces to the device while it computes the previous batch."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

Pieces = Mapping[str, Sequence[Tensor]]  # for each view, (..., B, H, W, C) pieces
Views = dict[str, Tensor]
_IMAGE_AXIS = -4

# Block forks during a copy: the child would inherit the locks that the copy holds.
_copy_lock = threading.Lock()
os.register_at_fork(
    before=_copy_lock.acquire,
    after_in_parent=_copy_lock.release,
    after_in_child=_copy_lock.release,
)


def joined_on_device[T](
    batches: Iterable[tuple[Pieces, T]], device: torch.device
) -> Iterator[tuple[Views, T]]:
    """Concatenate the pieces of each batch on `device`.

    Args:
        batches: Pairs of a batch's pieces and any other data, which is passed through.

    Yields:
        Pairs of a (..., B, H, W, C) tensor for each view and the other data.
    """
    # Use `map`: a loop variable would keep the pieces alive while the next ones load.
    if device.type == 'cuda':
        return _prefetch_to_device(iter(batches), device)
    return map(lambda batch: (_join_on_host(batch[0]), batch[1]), batches)


def _join_on_host(views: Pieces) -> Views:
    return {
        name: torch.cat([*pieces], _IMAGE_AXIS) if len(pieces) > 1 else pieces[0]
        for name, pieces in views.items()
    }


def _prefetch_to_device[T](
    batches: Iterator[tuple[Pieces, T]], device: torch.device
) -> Iterator[tuple[Views, T]]:
    """Copy one batch ahead, on a separate thread and CUDA stream.

    Only the calling thread reads from `batches`.
    """
    stream = torch.cuda.Stream(device)
    with ThreadPoolExecutor(1, 'copy', torch.cuda.set_device, (device,)) as thread:

        def start(batch: tuple[Pieces, T]) -> Future[tuple[Views, T]]:
            return thread.submit(_prepare_copy(*batch, device, stream))

        copies = map(start, batches)
        ready = [next(copies, None)]
        while ready[0]:
            ready[0].result()  # Frees the pieces' result files for the workers.
            ready.append(next(copies, None))
            yield ready.pop(0).result()  # type: ignore[union-attr]


def _prepare_copy[T](
    views: Pieces, rest: T, device: torch.device, stream: torch.cuda.Stream
) -> Callable[[], tuple[Views, T]]:
    """Allocate the joined views, and return the function that fills them."""
    joined: Views = {}
    pairs: list[tuple[Tensor, Tensor]] = []
    for name, pieces in views.items():
        sizes = [piece.shape[_IMAGE_AXIS] for piece in pieces]
        shape = list(pieces[0].shape)
        shape[_IMAGE_AXIS] = sum(sizes)
        # Allocate on the main stream, so that activations can reuse the memory.
        joined[name] = torch.empty(shape, dtype=pieces[0].dtype, device=device)
        pairs += zip(pieces, joined[name].split(sizes, _IMAGE_AXIS), strict=True)
    # Kernels that are still queued may be using that memory.
    stream.wait_stream(torch.cuda.current_stream(device))

    def copy() -> tuple[Views, T]:
        with _copy_lock, torch.cuda.stream(stream):
            while pairs:
                piece, target = pairs.pop()
                pinned = torch.empty(piece.shape, dtype=piece.dtype, pin_memory=True)
                # Copy with NumPy: torch's thread pool would compete with the workers.
                np.copyto(pinned.numpy(), piece.numpy())
                target.copy_(pinned, non_blocking=True)
                stream.synchronize()  # so that pinned memory is reused at once
        return joined, rest

    return copy
