"""Remove unusable and duplicate images, so that training data cannot leak into scores.

This module is the only definition of "the same image": two images are the same if their
decoded pixels are equal, regardless of file name, format, metadata or label.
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
    as_unreadable,
    check_usable,
    gather_read_errors,
    max_read_errors,
)
from selfsup.datasets.sources.subset import Subset
from selfsup.distributed.console import progress_bar
from selfsup.distributed.host_group import gather_objects, with_heartbeat
from selfsup.errors import InvalidPixels, Unreadable, UserError

# Checks an image, and raises `InvalidPixels` if the encoder cannot use it.
Conform = Callable[[np.ndarray], object]
_BATCH_SIZE, _MAX_EXAMPLES = 64, 3
_ALWAYS_READ = 100_000  # Datasets up to this size are always read in full.


def pixel_id(image: np.ndarray) -> int:
    """Return a 64-bit hash of an image. It is never 0, which means "unknown"."""
    digest = hashlib.sha256(f'{image.shape} {image.dtype}'.encode())
    digest.update(np.ascontiguousarray(image).data)
    return int.from_bytes(digest.digest()[:8], 'little') or 1


def read_ids(
    images: ImageSource, conform: Conform, workers: int
) -> tuple[np.ndarray, ReadErrors]:
    """Read and hash every image. All ranks must call this, and they split the work.

    Returns:
        The (N,) `pixel_id` of each image, with 0 for an unusable one, and the error
            messages of the unusable images.
    """

    def read(start: int) -> tuple[np.ndarray, ReadErrors]:
        indices, errors = range(len(images))[start : start + _BATCH_SIZE], {}
        ids = np.zeros(len(indices), np.uint64)
        for index in indices:
            try:
                conform(image := images.original(index))
                ids[index - start] = pixel_id(image)
            except (InvalidPixels, Unreadable, OSError) as error:
                errors[index] = str(as_unreadable(images, index, error))
        return ids, errors

    starts = range(0, len(images), _BATCH_SIZE)[get_rank() :: get_world_size()]
    local_ids, errors = np.zeros(len(images), np.uint64), ReadErrors()
    results = map_in_workers(read, starts, min(workers, len(starts) // 2))
    with with_heartbeat():
        progress = progress_bar(
            results, f'Checking {len(images):,} images', len(starts)
        )
        for (ids, batch_errors), start in zip(progress, starts, strict=True):
            local_ids[start : start + _BATCH_SIZE] = ids
            errors |= batch_errors
    return np.max(gather_objects(local_ids), 0), gather_read_errors(errors)


class Screened(Subset):
    """The usable images of `source`, without duplicates.

    Images that were not read are assumed to be distinct.

    Args:
        other_ids: The pixel ids of another dataset. Images with these ids are removed.

    Attributes:
        ids: The `pixel_id` of each image of `source`, or 0 if it is unknown.
        errors: The error message of each unusable image, by index in `source`.
        repeats: The `source` indices of duplicates of an earlier image.
        conflicts: The `source` indices of images that occur several times with
            different labels.
        copies: The `source` indices of images removed because of `other_ids`.
        places: For each image of `source`, its index in this dataset, or −1 if it was
            removed. A duplicate maps to the index of its first occurrence.
    """

    pixel_ids: np.ndarray

    def __init__(
        self,
        source: ImageSource,
        ids: np.ndarray,
        errors: ReadErrors,
        other_ids: Sequence[int] | np.ndarray = (),
    ) -> None:
        self.ids, self.errors = ids, errors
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
        kept[list(errors)] = False
        self.repeats = rows[(first != rows) & ~conflict]
        self.conflicts, self.copies = rows[conflict], rows[copy & (first == rows)]
        self.places = np.where(kept, kept.cumsum() - 1, -1)[first]
        super().__init__(source, rows[kept])
        self.pixel_ids = ids[kept]

    def drop_copies_of(self, other: 'Screened') -> 'Screened':
        """Return this dataset without the images that are also in `other`."""
        return Screened(self.source, self.ids, self.errors, other.ids)

    def also_in(self, other: 'Screened') -> list[str]:
        """Return the paths of the images that are also in `other`."""
        return self.paths(self.drop_copies_of(other).copies)

    def paths(self, rows: Sequence[int] | np.ndarray) -> list[str]:
        """Return the paths of the images at these indices of `source`."""
        return [self.source.path(int(row)) for row in rows]

    def fingerprint(self) -> str:
        complete = len(self) == len(self.source)
        return self.source.fingerprint() if complete else super().fingerprint()

    def shuffled(self, rng: np.random.Generator) -> np.ndarray:
        """Return the indices in random order.

        If only some images were read, this follows the order of `source`, so that
        removing one image does not change which others are sampled.
        """
        if self.pixel_ids.all():
            return super().shuffled(rng)
        order = self.source.shuffled(rng)
        return self.places[order[np.isin(order, self.indices)]]

    def remarks(self, copied: str = 'training') -> Iterator[str]:
        """Yield messages that say which images were left out, and why.

        Args:
            copied: The word for the dataset that `copies` were found in.
        """
        yield from (f'Left out: {error}' for error in self.errors.values())
        reasons = {
            'repeat an earlier image': self.repeats,
            'are duplicates with different labels': self.conflicts,
            f'are copies of {copied} images': self.copies,
        }
        for reason, rows in reasons.items():
            if len(rows):
                examples = format_examples(self.paths(rows[: _MAX_EXAMPLES + 1]))
                yield f'Left out {len(rows):,} image(s) that {reason}: {examples}'


def format_examples(paths: Sequence[str]) -> str:
    """Join the first few paths for a message, with '...' if there are more."""
    return ', '.join(paths[:_MAX_EXAMPLES]) + (
        ', ...' if len(paths) > _MAX_EXAMPLES else ''
    )


def screen(
    images: ImageSource,
    conform: Conform,
    workers: int,
    max_unreadable: float = MAX_UNREADABLE,
    needed: Callable[[ImageSource], np.ndarray] | None = None,
) -> Screened:
    """Read the images and remove unusable ones and duplicates. Call on all ranks.

    Args:
        conform: Raises `InvalidPixels` for an image that the encoder cannot use.
        workers: The number of worker processes per rank.
        max_unreadable: The fraction of images that may be unusable.
        needed: Returns the indices of the images that will be used, if not all are. In
            a large dataset only those are read, and it is called again whenever one of
            them is removed.

    Raises:
        UserError: If too many images are unusable or have conflicting labels.
    """
    ids, errors = np.zeros(len(images), np.uint64), ReadErrors()
    needed = needed if len(images) > _ALWAYS_READ else None
    while True:
        kept = Screened(images, ids, errors)
        wanted = kept.indices[needed(kept)] if needed else kept.indices
        if not len(unread := wanted[ids[wanted] == 0]):
            break
        ids[unread], new_errors = read_ids(Subset(images, unread), conform, workers)
        errors |= {
            int(unread[position]): error for position, error in new_errors.items()
        }
        read = np.union1d(np.flatnonzero(ids), list(errors)).astype(np.int64)
        check_usable(images, errors, max_unreadable, read)
    if len(kept.conflicts) > max_read_errors(len(images), max_unreadable):
        same_image = ids == ids[kept.conflicts[0]]
        examples = format_examples(kept.paths(np.flatnonzero(same_image)))
        raise UserError(
            f'{len(kept.conflicts):,} of {len(images):,} images are duplicates with '
            f'different labels, such as {examples}. Give each image one class.'
        )
    return kept


def check_few_copies(scored: Screened, advice: str) -> None:
    """Raise `UserError` if most evaluation images are copies of training images.

    `advice` is appended to the message and should say how to fix the problem.
    """
    if (count := len(scored.copies)) > len(scored):
        examples = format_examples(scored.paths(scored.copies))
        raise UserError(
            f'{count:,} of the {count + len(scored):,} images to score are the same '
            f'images as in the training set ({examples}), so the score would measure '
            f'memorisation. {advice}'
        )
