"""Split batches into pieces for the workers, to bound the loader's memory per node.

If each worker loaded full batches, 16 workers would keep more than 32 batches in
memory.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from selfsup.datasets.loader.workers import map_in_workers
from selfsup.distributed.limits import memory_limit
from selfsup.distributed.ranks import local_world_size

# Memory budgets per node, in bytes and as a fraction of the memory limit: first for the
# pieces being loaded (one per worker), then for the finished pieces in the queue.
_PIECES_BYTES, _PIECES_FRACTION = 512 * 10**6, 1 / 64
_AHEAD_BYTES, _AHEAD_FRACTION = 5 * 10**9, 1 / 8
_BATCHES_AHEAD = 2
_MAX_PIECE_BYTES = 32 * 10**6  # Above this, glibc maps new pages for every array.
_MAX_PIECES = 64  # per batch, because each piece keeps a file open


@dataclass(frozen=True)
class LoaderPlan:
    """How the batches of one rank are split among its workers.

    Attributes:
        workers: The number of worker processes.
        piece_size: The maximum number of images in a piece.
        piece_bytes: The size of the views in a full piece.
        pieces: The number of pieces in a full batch.
        prefetch: The number of pieces that each worker may load ahead.
    """

    workers: int
    piece_size: int
    piece_bytes: int
    pieces: int
    prefetch: int

    @property
    def node_bytes(self) -> int:
        """The peak memory, in bytes, of the views in all loaders of a node."""
        waiting = self.workers * self.prefetch + self.pieces + 2
        in_progress = 2 * max(1, self.workers)  # as separate crops, and stacked
        pinned = 4  # two buffers, whose sizes torch rounds up to a power of two
        return local_world_size() * (waiting + in_progress + pinned) * self.piece_bytes

    def slices(self, images: int) -> list[slice]:
        """Return the slice of each piece, for a batch of `images` images."""
        starts = range(0, images, self.piece_size)
        return [slice(start, start + self.piece_size) for start in starts]

    def map[Job, Result](
        self, function: Callable[[Job], Result], jobs: Iterable[Job]
    ) -> Iterator[list[Result]]:
        """Run one job for each piece, and yield the results batch by batch.

        Only the last batch may have fewer pieces.
        """
        results = map_in_workers(
            function, jobs, self.workers, self.prefetch, self.pieces
        )
        return iter(lambda: list(islice(results, self.pieces)), [])


def plan_loader(
    batch_size: int, image_bytes: int, workers: int, divisible: bool = True
) -> LoaderPlan:
    """Choose the piece size, worker count and prefetch depth for one rank.

    Args:
        batch_size: The batch size of this rank.
        image_bytes: The total size of one image's views.
        workers: The requested number of workers, which is reduced if memory is short.
        divisible: Whether a batch can be split into pieces.
    """
    limit, ranks = memory_limit(), local_world_size()
    loading_budget = min(_PIECES_BYTES, _PIECES_FRACTION * limit) / ranks
    queue_budget = min(_AHEAD_BYTES, _AHEAD_FRACTION * limit) / ranks
    size = batch_size
    if workers and divisible:
        max_piece_bytes = min(_MAX_PIECE_BYTES, loading_budget / workers)
        pieces = min(math.ceil(batch_size * image_bytes / max_piece_bytes), _MAX_PIECES)
        size = math.ceil(batch_size / pieces)
    pieces, piece_bytes = math.ceil(batch_size / size), size * image_bytes
    # Use fewer workers if pieces cannot be smaller, as with a detector's padded batch.
    max_queued = max(2, int(queue_budget / piece_bytes))
    workers = min(workers, max_queued // 2)
    target_prefetch = math.ceil(_BATCHES_AHEAD * pieces / max(1, workers))
    prefetch = max(2, min(target_prefetch, max_queued // max(1, workers)))
    return LoaderPlan(workers, size, piece_bytes, pieces, prefetch)
