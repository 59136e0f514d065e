"""Images that cannot be used: finding them, naming them, and knowing when to stop."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import numpy as np

from selfsup.datasets.base import ImageSource
from selfsup.datasets.decode import Leeway
from selfsup.datasets.workers import map_in_workers
from selfsup.errors import Unfit, Unreadable, UserError, check_range
from selfsup.ops.collectives import at_own_pace, gather_objects, rank, world_size

T = TypeVar('T')
Faults = dict[int, str]  # by the images' indices, each a sentence that names the file

_SPARE_FILES = 5  # so that a few odd files do not stop a small set
_SCAN_BATCH = 64


def named(images: ImageSource, index: int, fault: Exception) -> Unreadable:
    """Return any fault of an image as one that names it."""
    if isinstance(fault, Unreadable):
        return fault
    # An OSError comes from a user's own source.
    reason = fault if isinstance(fault, Unfit) else f'cannot be read: {fault}.'
    return Unreadable(f'{images.path(index)} {reason}')


def read_as(
    images: ImageSource,
    index: int,
    view: Callable[[np.ndarray], T],
    leeway: Leeway | None,
) -> T:
    """Return `view` of an image, or raise `Unreadable` with its name."""
    try:
        return view(images.read_reduced(index, leeway))
    except (Unfit, OSError) as fault:
        raise named(images, index, fault) from fault


def probes(images: ImageSource, count: int, read: Callable[[int], T]) -> Iterator[T]:
    """Yield `read` of evenly spaced images. Only if all fail is that an error."""
    places = np.linspace(0, len(images) - 1, min(count, len(images)), dtype=int)
    faults = []
    for index in places.tolist():
        try:
            yield read(index)
        except (Unreadable, OSError) as fault:
            faults.append(fault)
    if len(faults) == len(places):
        others = f' Nor can {len(faults) - 1} other(s) be used.' * (len(faults) > 1)
        raise UserError(f'{faults[0]}{others}')


def scan(
    images: ImageSource, view: Callable[[np.ndarray], object], workers: int
) -> Faults:
    """Read all images, on all ranks together, and return those that fail."""

    def check(first: int) -> Faults:
        faults = {}
        for index in range(first, min(first + _SCAN_BATCH, len(images))):
            try:
                read_as(images, index, view, lambda *_: 8)
            except Unreadable as fault:
                faults[index] = str(fault)
        return faults

    firsts = range(0, len(images), _SCAN_BATCH)[rank() :: world_size()]
    own = map_in_workers(check, firsts, min(workers, len(firsts) // 4))
    with at_own_pace():
        found = {i: fault for faults in own for i, fault in faults.items()}
    return of_all_ranks(found)


def of_all_ranks(own: Faults) -> Faults:
    return dict(sorted(pair for each in gather_objects(own) for pair in each.items()))


def tell_left_out(faults: Faults) -> None:
    for fault in faults.values() if rank() == 0 else ():
        print(f'Left out: {fault}', file=sys.stderr)


class Tolerance:
    """Counts a run's distinct unusable images against a `share` of those it has met."""

    def __init__(self, size: int, share: float) -> None:
        check_range('max_unreadable', share, 0, 0.5)
        self.size, self.share = size, share
        self.known: set[int] = set()

    def allowed(self, drawn: int) -> float:
        most = self.share * min(drawn, self.size) + _SPARE_FILES * bool(self.share)
        return min(most, self.size / 2)

    def note(self, faults: Mapping[int, str], drawn: int) -> list[str]:
        """Return the faults that are new, or stop if there are too many."""
        new = [fault for index, fault in faults.items() if index not in self.known]
        self.known.update(faults)
        if len(self.known) > self.allowed(drawn):
            raise UserError(
                f'{len(self.known):,} images could not be used, which is more than '
                f'train_dataloader.max_unreadable ({self.share:.0%}) allows, so the '
                f'run has stopped. The last: {new[-1]}'
            )
        return new
