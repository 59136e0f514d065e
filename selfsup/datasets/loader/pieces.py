"""Loading batches in pieces, so that a node's loaders hold a bounded number of bytes.

If each worker made whole batches, 16 workers would hold more than 32 of them.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from selfsup.datasets.loader.workers import map_in_workers
from selfsup.distributed.limits import memory_limit
from selfsup.distributed.ranks import local_ranks

Job = TypeVar('Job')
Result = TypeVar('Result')

# For a node: one piece for each of its workers, and the finished pieces that wait.
_PIECES_BYTES, _PIECES_FRACTION = 512 * 10**6, 1 / 64  # of the memory limit
_AHEAD_BYTES, _AHEAD_FRACTION = 5 * 10**9, 1 / 8
_BATCHES_AHEAD = 2
_MAX_PIECE_BYTES = 32 * 10**6  # Above this, glibc maps new pages for every array.
_MAX_PIECES = 64  # in a batch, since each holds a file open


@dataclass(frozen=True)
class LoaderPlan:
    """How one rank's workers share its batches.

    Attributes:
        piece_size: The most images in a piece.
        pieces: The pieces of a full batch.
        prefetch: The pieces that each worker may be ahead by.
    """

    workers: int
    piece_size: int
    piece_bytes: int
    pieces: int
    prefetch: int

    @property
    def node_bytes(self) -> int:
        """Return the most bytes of views that a node's loaders hold at a time."""
        waiting = self.workers * self.prefetch + self.pieces + 2
        in_the_making = 2 * max(1, self.workers)  # as crops, and then stacked
        pinned = 4  # two, which torch rounds up to powers of two
        return local_ranks() * (waiting + in_the_making + pinned) * self.piece_bytes

    def slices(self, images: int) -> list[slice]:
        """Cut a batch of this many images into its pieces."""
        starts = range(0, images, self.piece_size)
        return [slice(start, start + self.piece_size) for start in starts]

    def map(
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
    """Plan for a rank's batches, given the bytes of all of one image's views."""
    limit, ranks = memory_limit(), local_ranks()
    for_pieces = min(_PIECES_BYTES, _PIECES_FRACTION * limit) / ranks
    for_waiting = min(_AHEAD_BYTES, _AHEAD_FRACTION * limit) / ranks
    size = batch_size
    if workers and divisible:
        most_bytes = min(_MAX_PIECE_BYTES, for_pieces / workers)
        pieces = min(math.ceil(batch_size * image_bytes / most_bytes), _MAX_PIECES)
        size = math.ceil(batch_size / pieces)
    pieces, piece_bytes = math.ceil(batch_size / size), size * image_bytes
    # Pieces that cannot shrink, such as a detector's padded batch, get fewer workers.
    room = max(2, int(for_waiting / piece_bytes))
    workers = min(workers, room // 2)
    wanted = math.ceil(_BATCHES_AHEAD * pieces / max(1, workers))
    prefetch = max(2, min(wanted, room // max(1, workers)))
    return LoaderPlan(workers, size, piece_bytes, pieces, prefetch)
