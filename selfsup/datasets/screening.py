"""Reducing a set to its usable, distinct images, so that no score can leak.

This is the one place that decides what "the same image" is: equal decoded pixels,
whatever the files' names, formats, metadata or labels.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from mmengine.dist import get_rank, get_world_size

from selfsup.datasets.loader.workers import map_in_workers
from selfsup.datasets.sources.base import ImageSource
from selfsup.datasets.sources.skip_unreadable import (
    MAX_UNREADABLE,
    ReadErrors,
    allowed_faults,
    as_unreadable,
    check_usable,
    gather_read_errors,
)
from selfsup.datasets.sources.subset import Subset
from selfsup.distributed.console import progress_bar
from selfsup.distributed.host_group import gather_objects, with_heartbeat
from selfsup.errors import InvalidPixels, Unreadable, UserError

Conform = Callable[
    [np.ndarray], object
]  # raises `InvalidPixels` for pixels that do not suit
_BATCH, _NAMED = 64, 3
_ALWAYS_READ = 100_000  # A set of up to this many images is read whole.


def pixel_id(image: np.ndarray) -> int:
    """Return a 64-bit hash of an image. It is never 0, which stands for unknown."""
    digest = hashlib.sha256(f'{image.shape} {image.dtype}'.encode())
    digest.update(np.ascontiguousarray(image).data)
    return int.from_bytes(digest.digest()[:8], 'little') or 1


def read_ids(
    images: ImageSource, conform: Conform, workers: int
) -> tuple[np.ndarray, ReadErrors]:
    """Return each image's `pixel_id`, or 0 and its fault. All ranks share the work."""

    def read(first: int) -> tuple[np.ndarray, ReadErrors]:
        indices, faults = range(len(images))[first : first + _BATCH], {}
        ids = np.zeros(len(indices), np.uint64)
        for index in indices:
            try:
                conform(image := images.original(index))
                ids[index - first] = pixel_id(image)
            except (InvalidPixels, Unreadable, OSError) as fault:
                faults[index] = str(as_unreadable(images, index, fault))
        return ids, faults

    firsts = range(0, len(images), _BATCH)[get_rank() :: get_world_size()]
    own, faults = np.zeros(len(images), np.uint64), ReadErrors()
    results = map_in_workers(read, firsts, min(workers, len(firsts) // 2))
    with with_heartbeat():
        shown = progress_bar(results, f'Checking {len(images):,} images', len(firsts))
        for (ids, found), first in zip(shown, firsts, strict=True):
            own[first : first + _BATCH] = ids
            faults |= found
    return np.max(gather_objects(own), 0), gather_read_errors(faults)


class Screened(Subset):
    """Each usable image of `source` once. Images that were not read count as distinct.

    Attributes:
        ids: The `pixel_id` of each image of `source`, or 0.
        faults: The images of `source` that cannot be used.
        repeats: Those that an earlier one stands for.
        conflicts: Those that are there several times, with different labels.
        copies: Those that were left out since another set has them.
        places: Where each image of `source`, or the one that stands for it, lies in
            this set; or −1.
    """

    pixel_ids: np.ndarray

    def __init__(
        self,
        source: ImageSource,
        ids: np.ndarray,
        faults: ReadErrors,
        other_ids: Sequence[int] | np.ndarray = (),
    ) -> None:
        self.ids, self.faults = ids, faults
        rows, known = np.arange(len(source)), np.flatnonzero(ids)
        _, firsts, groups = np.unique(
            ids[known], return_index=True, return_inverse=True
        )
        first = rows.copy()
        first[known] = known[firsts][groups]
        differs = (source.labels != source.labels[first]).reshape(len(rows), -1).any(1)
        conflict = np.isin(first, first[differs])
        copy = (ids != 0) & np.isin(ids, np.asarray(other_ids, np.uint64)) & ~conflict
        kept = (first == rows) & ~conflict & ~copy
        kept[list(faults)] = False
        self.repeats = rows[(first != rows) & ~conflict]
        self.conflicts, self.copies = rows[conflict], rows[copy & (first == rows)]
        self.places = np.where(kept, kept.cumsum() - 1, -1)[first]
        super().__init__(source, rows[kept])
        self.pixel_ids = ids[kept]

    def drop_copies_of(self, other: 'Screened') -> 'Screened':
        return Screened(self.source, self.ids, self.faults, other.ids)

    def also_in(self, other: 'Screened') -> list[str]:
        """Name the images that `other` has too."""
        return self.paths(self.drop_copies_of(other).copies)

    def paths(self, rows: Sequence[int] | np.ndarray) -> list[str]:
        """Name some images of `source`."""
        return [self.source.path(int(row)) for row in rows]

    def fingerprint(self) -> str:
        whole = len(self) == len(self.source)
        return self.source.fingerprint() if whole else super().fingerprint()

    def shuffled(self, rng: np.random.Generator) -> np.ndarray:
        """If only some were read, leaving one out must not draw others anew."""
        if self.pixel_ids.all():
            return super().shuffled(rng)
        order = self.source.shuffled(rng)
        return self.places[order[np.isin(order, self.indices)]]

    def remarks(self, copied: str = 'training') -> Iterator[str]:
        """Say what was left out, and why."""
        yield from (f'Left out: {fault}' for fault in self.faults.values())
        reasons = {
            'repeat an earlier image': self.repeats,
            'are one image under different labels': self.conflicts,
            f'are copies of {copied} images': self.copies,
        }
        for reason, rows in reasons.items():
            if len(rows):
                examples = format_examples(self.paths(rows[: _NAMED + 1]))
                yield f'Left out {len(rows):,} image(s) that {reason}: {examples}'


def format_examples(paths: Sequence[str]) -> str:
    return ', '.join(paths[:_NAMED]) + (', ...' if len(paths) > _NAMED else '')


def screen(
    images: ImageSource,
    conform: Conform,
    workers: int,
    max_unreadable: float = MAX_UNREADABLE,
    needed: Callable[[ImageSource], np.ndarray] | None = None,
) -> Screened:
    """Read the images, and stop if too many cannot be used. All ranks call it.

    Args:
        needed: Gives the places of the images that will be used, if not all are. In a
            large set only those are read, and it is asked again if any is left out.
    """
    ids, faults = np.zeros(len(images), np.uint64), ReadErrors()
    needed = needed if len(images) > _ALWAYS_READ else None
    while True:
        kept = Screened(images, ids, faults)
        wanted = kept.indices[needed(kept)] if needed else kept.indices
        if not len(new := wanted[ids[wanted] == 0]):
            break
        ids[new], found = read_ids(Subset(images, new), conform, workers)
        faults |= {int(new[place]): fault for place, fault in found.items()}
        read = np.union1d(np.flatnonzero(ids), list(faults)).astype(np.int64)
        check_usable(images, faults, max_unreadable, read)
    if len(kept.conflicts) > allowed_faults(len(images), max_unreadable):
        first = ids == ids[kept.conflicts[0]]
        raise UserError(
            f'{len(kept.conflicts):,} of {len(images):,} images are there again under '
            f'another label, such as {format_examples(kept.paths(np.flatnonzero(first)))}. '
            'Give each image one class.'
        )
    return kept


def check_few_copies(scored: Screened, advice: str) -> None:
    """Refuse a scored set that consists mostly of training images."""
    if (count := len(scored.copies)) > len(scored):
        raise UserError(
            f'{count:,} of the {count + len(scored):,} images to score are the same '
            f'images as in the training set ({format_examples(scored.paths(scored.copies))}), '
            f'so the score would be of what was learned by heart. {advice}'
        )
